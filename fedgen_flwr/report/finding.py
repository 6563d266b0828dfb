"""What a study found, in a plain sentence or two."""

import math
from typing import Any

import numpy as np
import pandas as pd

from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.methods import as_served, compare_methods, method_key
from fedgen_flwr.analysis.statistics import Labels, Sweep, in_setting, label
from fedgen_flwr.report.amounts import Amounts, at
from fedgen_flwr.statistics.drift_risks import LEVEL

_VERDICTS = {-1: "clearly lower", 1: "clearly higher", 0: "not clearly different"}
_ONE_TRIAL = "One trial cannot tell that from chance."


def main_key(sweep: Sweep) -> str | None:
    """Return the swept key that the finding and the figures are about."""
    in_order = ("epsilon", "R", "faulty", "strategy", "passes", "K", "n", *sweep.keys)
    return next((key for key in in_order if key in sweep.keys), None)


def compared(sweep: Sweep) -> Sweep:
    """Return the runs as they are compared: personalised methods by their clients' own models."""
    key = method_key(sweep)
    is_about_methods = key is not None and key == main_key(sweep)
    return as_served(sweep) if is_about_methods else sweep


def finding(sweep: Sweep, saved: Labels, say: Amounts) -> list[str]:
    """Say what was found. The first sentence is the answer. `saved` is the model's setting."""
    key, sweep = main_key(sweep), compared(sweep)
    is_contest = key and len(sweep.keys) == 1 and sweep.finished[key].nunique() > 1
    if key is None:
        text = level(sweep, say)
    elif is_contest and key == "epsilon" and math.inf in sweep.by(key):
        text = _cost_of_privacy(sweep, saved, say)
    elif is_contest and key == method_key(sweep):
        text = _ranking(sweep, key, say)
    else:
        text = _change(sweep, key, say)
    if "global_risk" in sweep.runs:
        text.append("A personalised method counts with its clients' own models.")
    if sweep.diverged:
        text.append(f"That leaves out {sweep.diverged} of {len(sweep.runs)} runs, which diverged.")
    return text


def level(setting: Sweep, say: Amounts) -> list[str]:
    """Say how good one setting's models are. The first two sentences say the most."""
    risks = {figure: setting.estimate(figure) for figure in setting.figures}
    new = risks["population_risk"]
    personal = risks.get("population_personal_risk")
    found = [_on_new_rows(new, setting, say, is_global=bool(personal and personal.trials))]
    if "guess_risk" in setting.runs:
        guess = say.plain(setting.runs["guess_risk"].mean(), new.reach)
        verdict = f"is wrong for {guess}" if say.is_rate() else f"gives {guess}"
        found.append(f"Always {setting.target.guess} {verdict}.")
    if own := risks.get("empirical_risk"):
        found.append(f"On training {say.unit} the {say.noun} is {say.plain(own.mean, new.reach)}.")
    if personal:
        found.append(
            f"The {say.noun} of the clients' own models on new {say.unit} is {say.level(personal)}."
        )
    if own := risks.get("unseen_risk"):
        found.append(f"{_new_clients(setting)}, the model's {say.noun} is {say.level(own)}.")
    return found


def _on_new_rows(new: Estimate, setting: Sweep, say: Amounts, *, is_global: bool) -> str:
    """Say whom the risk is about: on the user's own data, the very models that were trained."""
    model = "global model" if is_global else "model"
    subject, is_, has, ending = f"The {model}", "is", "has", "."
    count = len(setting.finished)
    if setting.corrected and count > 1:
        subject = f"The {count} {model}s that were trained"
        is_, has = "are on average", "have on average"
    elif setting.corrected:
        subject += " that was trained"
    elif new.trials > 1:
        ending = f", as a mean over {new.trials} trials."
    mean = say.mean(new)
    risk = f"{is_} wrong for {mean} of" if say.is_rate() else f"{has} a {say.noun} of {mean} on"
    return f"{subject} {risk} new {say.unit}{say.interval(new)}{ending}"


def _new_clients(setting: Sweep) -> str:
    """Say which clients the unseen risk and its interval are about."""
    if not setting.new_clients:
        return "At clients that never trained"
    if (count := len(setting.new_clients.weights)) == 1:
        return "At the one client that never trained, which says little of others"
    return f"On average over clients like the {count} that were left out of the training"


def _ranking(sweep: Sweep, key: str, say: Amounts) -> list[str]:
    methods = compare_methods(sweep)
    risks = {m.labels[key]: m.runs.estimate("population_risk") for m in methods}
    best = min((name for name in risks if risks[name].trials), key=lambda name: risks[name].mean)
    is_personal = in_setting(sweep.runs, {key: best}).filter(["global_risk"]).count().any()
    own = ", with the clients' own models, which are not saved" if is_personal else ""
    text = (
        f"Of {len(methods)} methods, {best} has the lowest {say.noun} on new {say.unit}, at "
        f"{say.level(risks[best])}{own}."
    )
    signs = {m.labels[key]: m.differences["population_risk"] for m in methods[1:]}
    if max(found.trials for found in signs.values()) < 2:
        return [text, _ONE_TRIAL]
    verdicts = [
        f"{verdict} for {', '.join(names)}"
        for sign, verdict in _VERDICTS.items()
        if (names := [name for name, found in signs.items() if found.sign == sign and found.trials])
    ]
    return [text, f"Against {methods[0].labels[key]}, the {say.noun} is {'; '.join(verdicts)}."]


def _cost_of_privacy(sweep: Sweep, saved: Labels, say: Amounts) -> list[str]:
    private = sweep.by("epsilon")
    plain, least = private.pop(math.inf), min(private)
    levels = []
    for epsilon in sorted(private, reverse=True):
        risk = private[epsilon].estimate("population_risk")
        remark = " (the saved model's setting)" if epsilon == saved["epsilon"] else ""
        levels.append(f"{say.mean(risk)} at epsilon={epsilon:g}{remark}")
    risk, cost = plain.estimate("population_risk"), private[least].minus(plain, "population_risk")
    text = [
        f"The {say.noun} on new {say.unit} is {say.mean(risk)} without noise, {', '.join(levels)}.",
        f"Privacy adds {say.change(cost)} at epsilon={least:g}.",
    ]
    return [*text, _ONE_TRIAL] if risk.trials < 2 else text


def _change(sweep: Sweep, key: str, say: Amounts) -> list[str]:
    changes = []
    for others, group in sweep.on_one_measure(key).holding_all_but(key):
        settings = [(labels, runs) for labels, runs in group.split([key]) if len(runs.finished)]
        if len(settings) > 1:
            (first, start), (last, end) = settings[0], settings[-1]
            gap, risk = (end.minus(start, f) for f in ("generalization_error", "population_risk"))
            changes.append((others, first, last, gap, risk))
    if not changes:
        return [f"Too few values of {key} have finished to compare them."]
    others, first, last, gap, risk = changes[0]
    if not gap.trials:
        return [f"No trial has finished at both {label(first)} and {label(last)}."]
    mix = " at their mix of classes" if "reweighted_risk" in sweep.runs else ""
    target = f"{label(last)} rounds" if key == "R" else label(last)
    text = [
        f"From {label(first)} to {target}{at(others)}, the {say.noun} on new {say.unit} "
        f"{_moves(risk, say)}.",
        f"The generalization error, which is how far that lies above the {say.noun} on training "
        f"{say.unit}{mix}, {_moves(gap, say)}.",
    ]
    if gap.trials < 2:
        return [*text, _ONE_TRIAL]
    if key == method_key(sweep):
        text.append(
            "These intervals are for this one comparison; the table of methods widens them."
        )
    if key in ("fault", "faulty") and len(changes) > 1:  # an attack shows in the error itself
        where, *_, largest = max(changes, key=lambda change: np.nan_to_num(abs(change[4].mean)))
        most = f"The {say.noun} changes most{at(where)}, by {say.mean(largest, ' points')}."
        text.append(f"The study makes this comparison {len(changes)} times. {most}")
    elif len(changes) > 1:
        signs = [change[3].sign for change in changes]
        text.append(
            f"The study makes this comparison {len(signs)} times, under different values of "
            f"{' and '.join(others) or 'the other keys'}. The generalization error rises in "
            f"{signs.count(1)} of them, falls in {signs.count(-1)}, and shows no clear change in "
            f"{signs.count(0)}."
        )
    return text


def _moves(change: Estimate, say: Amounts) -> str:
    if change.trials < 2:
        return f"changes by {say.change(change)}"
    if not change.sign or abs(change.mean) <= say.least_change:
        return f"shows no clear change: {say.change(change)}"
    return (
        f"rises by {say.change(change)}" if change.sign > 0 else f"falls by {say.change(-change)}"
    )


def _size(value: float, say: Amounts) -> str:
    return say.plain(abs(value), sign=" points")


def on_drift(row: "pd.Series[Any]", setting: Sweep, say: Amounts) -> list[str]:
    """Say whether a run's risk worsens with time, if that was tested."""
    if pd.isna(row.get("drift_p")):
        return []
    rise = f"{_size(row['drift_rise'], say)} {'above' if row['drift_rise'] > 0 else 'below'}"
    if abs(row["drift_rise"]) <= say.least_change:
        rise = "the same as"
    verdict = "The data drift" if row["drift_p"] < LEVEL else "No drift is shown"
    text = (
        f"{verdict}: on the latest rows, the {say.noun} of each round's model is "
        f"{rise} that on the period right after its training (one-sided p = {row['drift_p']:.2g})."
    )
    if len(tests := setting.runs["drift_p"].dropna()) > 1:
        text += (
            f" {(tests < LEVEL).sum()} of {len(tests)} runs show a drift at the {LEVEL:.0%} level."
        )
    return [text]


def on_gains(gains: dict[str, Estimate], say: Amounts) -> str:
    """Say which clients have a lower risk in the federation than alone."""
    differing = {name: gain for name, gain in gains.items() if abs(gain.mean) > say.least_change}
    if not differing:
        return f"Every client has the same {say.noun} in the federation as alone." if gains else ""
    named: dict[str, list[str]] = {"lower": [], "higher": []}
    for name, gain in differing.items():
        named["lower" if gain.mean > 0 else "higher"].append(f"{name} (by {_size(gain.mean, say)})")
    parts = ", and ".join(f"{word} for {', '.join(some)}" for word, some in named.items() if some)
    verdict = "That may be chance."
    if clear := [name for name, gain in differing.items() if gain.sign]:
        verdict = f"That is beyond chance for {', '.join(clear)}."
    elif max(gain.trials for gain in gains.values()) < 2:
        verdict = "One trial does not test that against chance."
    return f"Against training alone, the federation's {say.noun} is {parts}. {verdict}"
