"""What a study found, in a plain sentence or two."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from clients.protocol.targets import NUMBER
from fedgen_flwr.analysis.drift import LEVEL
from fedgen_flwr.analysis.methods import as_served, compare_methods, method_key
from fedgen_flwr.analysis.statistics import Estimate, Sweep, label, number


def main_key(sweep: Sweep) -> str | None:
    """Return the swept key that the finding and the figures are about."""
    in_order = ("epsilon", "R", "strategy", "passes", "K", "n", *sweep.keys)
    return next((key for key in in_order if key in sweep.keys), None)


def finding(sweep: Sweep) -> str:
    """Say in a plain sentence or two what was found."""
    key = main_key(sweep)
    if key and key == method_key(sweep):
        sweep = replace(sweep, runs=as_served(sweep.runs))
    if key is None:
        text = _level(sweep)
    elif sweep.keys == ("epsilon",) and sweep.runs["epsilon"].eq(math.inf).any():
        text = _cost_of_privacy(sweep)
    elif sweep.keys == (method_key(sweep),) and sweep.runs[key].nunique() > 2:
        text = _ranking(sweep, key)
    else:
        text = _change(sweep, key)
    if "global_risk" in sweep.runs:
        text += " A personalised method counts with its clients' own models."
    if sweep.target is NUMBER:
        text += " Risks are mean squared errors."
    if diverged := sweep.runs["population_risk"].isna().sum():
        text += f" That leaves out {diverged} of {len(sweep.runs)} runs, which diverged."
    return text


def _level(sweep: Sweep) -> str:
    risks = {figure: sweep.estimate(figure) for figure in sweep.figures}
    text = f"The risk is {risks['population_risk']} on new data"
    if "empirical_risk" in risks:
        text += (
            f" and {risks['empirical_risk']} on the training rows, so the generalization error is "
            f"{risks['generalization_error']}"
        )
    text += "."
    if own := risks.get("population_personal_risk"):
        text += f" That is the global model; the clients' own models have a risk of {own}."
    if "guess_risk" in sweep.runs:
        guess = number(sweep.runs["guess_risk"].mean())
        text += f" Always {sweep.target.guess} has a risk of {guess}."
    if "unseen_risk" in risks:
        text += f" On clients that never trained, the model's risk is {risks['unseen_risk']}."
    return text


def _ranking(sweep: Sweep, key: str) -> str:
    methods = compare_methods(sweep)
    risks = {m.labels[key]: m.runs.estimate("population_risk") for m in methods}
    best = min((name for name in risks if risks[name].trials), key=lambda name: risks[name].mean)
    text = f"Of {len(methods)} methods, {best} has the lowest population risk ({risks[best]})."
    signs = {m.labels[key]: m.differences["population_risk"] for m in methods[1:]}
    if max(found.trials for found in signs.values()) < 2:
        return f"{text} One trial cannot tell that from chance."
    verdicts = [
        f"{verdict} for {', '.join(names)}"
        for sign, verdict in (
            (-1, "clearly lower"),
            (1, "clearly higher"),
            (0, "not clearly different"),
        )
        if (names := [name for name, found in signs.items() if found.sign == sign and found.trials])
    ]
    return f"{text} Against {methods[0].labels[key]}, that risk is {'; '.join(verdicts)}."


def _cost_of_privacy(sweep: Sweep) -> str:
    *private, (_, plain) = sorted(sweep.split(["epsilon"]), key=lambda pair: pair[0]["epsilon"])
    costs = [
        f"{runs.minus(plain, 'population_risk')} at {label(labels)}" for labels, runs in private
    ]
    risk = plain.estimate("population_risk")
    text = f"Without noise the population risk is {risk}. Privacy adds {', '.join(costs)}."
    return text + " One trial cannot tell that from chance." * (risk.trials < 2)


def _change(sweep: Sweep, key: str) -> str:
    changes = []
    for others, group in sweep.on_one_measure(key).holding_all_but(key):
        settings = [
            pair for pair in group.split([key]) if pair[1].runs["population_risk"].notna().any()
        ]
        if len(settings) > 1:
            (first, start), (last, end) = settings[0], settings[-1]
            gap, risk = (end.minus(start, f) for f in ("generalization_error", "population_risk"))
            changes.append((others, first, last, gap, risk))
    if not changes:
        return f"Too few values of {key} have finished to compare them."
    others, first, last, gap, risk = changes[0]
    text = (
        f"From {label(first)} to {label(last)}{f' at {label(others)}' if others else ''}, the "
        f"generalization error {_moves(gap)} and the population risk {_moves(risk)}."
    )
    if not gap.trials:
        return f"No trial has finished at both {label(first)} and {label(last)}."
    if gap.trials < 2:
        return f"{text} One trial cannot tell that from chance."
    if len(changes) > 1:
        signs = [change[3].sign for change in changes]
        text += (
            f" The study makes this comparison {len(signs)} times, under different values of "
            f"{' and '.join(others) or 'the other keys'}. The generalization error rises in "
            f"{signs.count(1)} of them, falls in {signs.count(-1)}, and shows no clear change in "
            f"{signs.count(0)}."
        )
    return text


def _moves(change: Estimate) -> str:
    if change.trials < 2:
        return f"changes by {number(change.mean)}"
    if not change.sign:
        return f"shows no clear change ({change})"
    return f"rises by {change}" if change.sign > 0 else f"falls by {-change}"


def on_drift(row: "pd.Series[Any]", setting: Sweep) -> list[str]:
    """Say whether a run's risk worsens with time, if that was tested."""
    if pd.isna(row.get("drift_p")):
        return []
    verdict = "The data drift" if row["drift_p"] < LEVEL else "No drift is shown"
    text = (
        f"{verdict}: each round's model has a risk on the latest rows that is "
        f"{number(abs(row['drift_rise']))} {'above' if row['drift_rise'] > 0 else 'below'} that on "
        f"the period right after its training (one-sided p = {row['drift_p']:.2g})."
    )
    if len(tests := setting.runs["drift_p"].dropna()) > 1:
        text += (
            f" {(tests < LEVEL).sum()} of {len(tests)} runs show a drift at the {LEVEL:.0%} level."
        )
    return [text]


def on_gains(gains: dict[str, Estimate]) -> str:
    """Say which clients have a lower risk in the federation than alone."""
    better, worse = ([name for name in gains if sign * gains[name].mean > 0] for sign in (1, -1))
    parts = [
        f"{word} for " + ", ".join(f"{name} (by {number(abs(gains[name].mean))})" for name in some)
        for word, some in (("lower", better), ("higher", worse))
        if some
    ]
    if not parts:
        return "Every client has the same risk in the federation as alone." if gains else ""
    verdict = "That may be chance."
    if clear := [name for name in gains if gains[name].sign]:
        verdict = f"That is beyond chance for {', '.join(clear)}."
    elif max(gain.trials for gain in gains.values()) < 2:
        verdict = "One trial does not test that against chance."
    return f"Against training alone, the federation's risk is {', and '.join(parts)}. {verdict}"
