"""Learning curves: the risks round by round."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.intervals import of_trained_models
from fedgen_flwr.analysis.methods import as_served, method_key
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.drawing import (
    COLOURS,
    Picture,
    add_legend,
    draw_series,
    label_errors,
    make_panels,
)

_MOST_COURSES = 4
_COURSE = ("empirical_risk", "population_risk", "generalization_error")
_PERIODS = {
    "empirical_risk": "training rows",
    "next_risk": "next period",
    "latest_risk": "latest rows",
}


def pictures(results: StoredStudy) -> Iterator[Picture]:
    """Yield the curves of the trials that were evaluated throughout, if there are any."""
    finished = results.sweep.runs.dropna(subset="population_risk")
    rounds = results.rounds.merge(finished.filter(regex="^run$|_rows$"))
    counts = rounds.groupby("run")["round"].transform("size")
    # Where tuning picked R, the trials' rounds are not the same stages of a training.
    if counts.max() < 2 or {"R", "passes"} & set(results.tuned):
        return
    by_setting = [rounds[key] for key in results.sweep.keys or ("K",)]
    traced = rounds[counts > 1]
    runs_at = traced.groupby([*by_setting, "round"], dropna=False)["run"].transform("size")
    traced = traced[runs_at == runs_at.groupby(by_setting, dropna=False).transform("max")]
    sweep = replace(results.sweep, runs=traced)
    say, count, all_ = (
        Amounts(results.risk_kind),
        *(t["trial"].nunique() for t in (traced, finished)),
    )
    trials = f"{count} trial{'s' * (count > 1)}"
    if count < all_:
        trials = (
            f"the first {count} of {all_} trials, so the curves may end beside the tables' means"
        )
    if method_key(sweep):
        yield _methods(as_served(replace(sweep, runs=traced)), say, trials)
    yield _course(sweep, say, trials)
    if "drift_p" in finished and finished["drift_p"].notna().any():
        yield _periods(results)


def _by_round(setting: Sweep) -> list[Sweep]:
    return [runs for _, runs in sorted(setting.split(["round"]), key=lambda at: at[0]["round"])]


def _course(sweep: Sweep, say: Amounts, trials: str) -> Picture:
    settings = list(sweep.split(sweep.keys))
    shown = sorted(settings, key=lambda pair: -pair[1].runs["round"].max())[:_MOST_COURSES]
    names = [name for name in _COURSE if name in sweep.runs]
    figure, panels = make_panels(len(names))
    for index, (labels, setting) in enumerate(shown):
        points = _by_round(setting)
        x = [runs.value_of("round") for runs in points]
        for axes, name in zip(panels, names, strict=True):
            draw_series(axes, x, [runs.estimate(name) for runs in points], index, label(labels))
            axes.set_xlabel("round")
            label_errors(axes.yaxis, name, say)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(settings) > 1:
        add_legend(figure, panels[0])
    caption = (
        f"The {say.noun} after each round, over {trials}. The training rows are those that were "
        "trained on so far."
    )
    if len(shown) < len(settings):
        caption += (
            f" {len(shown)} of {len(settings)} settings, those with the most rounds, are drawn."
        )
    return Picture("rounds", figure, caption, panels)


def _methods(sweep: Sweep, say: Amounts, trials: str) -> Picture:
    settings = list(sweep.split(sweep.keys))
    figure, (by_round, by_traffic) = make_panels(2)
    for index, (labels, setting) in enumerate(settings[: len(COLOURS)]):
        points = _by_round(setting)
        risks = [runs.estimate("population_risk") for runs in points]
        name = label(labels).removeprefix(f"{method_key(sweep)}=")
        draw_series(by_round, [runs.value_of("round") for runs in points], risks, index, name)
        traffic = [runs.runs["bytes_sent"].mean() / 1e6 for runs in points]
        draw_series(by_traffic, traffic, risks, index, name)
    for axes, name in ((by_round, "round"), (by_traffic, "traffic (MB)")):
        axes.set_xlabel(name)
        label_errors(axes.yaxis, "population_risk", say)
        axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))
    by_round.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(figure, by_round)
    caption = f"Each method's {say.noun} on new rows against rounds and traffic, over {trials}."
    if sweep.has_intervals:
        caption += " Bands are 95% intervals."
    if len(settings) > len(COLOURS):
        caption += f" Only the first {len(COLOURS)} of {len(settings)} settings are drawn."
    return Picture("methods", figure, caption, (by_round, by_traffic))


def _periods(results: StoredStudy) -> Picture:
    tested = chosen_setting(results)[1].runs.dropna(subset="drift_p")
    run = (tested if len(tested) else results.runs.dropna(subset="drift_p"))["run"].iloc[0]
    rounds = results.rounds[results.rounds["run"] == run].dropna(subset="next_risk")
    figure, (axes,) = make_panels(1)
    limits = results.sweep.meaning("risk").limits
    for index, (name, heading) in enumerate(_PERIODS.items()):
        points = [
            of_trained_models(np.array([row[name]]), row.get(f"{name}_se", np.nan), 1, limits)
            for row in rounds.to_dict("records")
        ]
        draw_series(axes, list(rounds["round"]), points, index, heading)
    axes.set_xlabel("round")
    label_errors(axes.yaxis, "risk", Amounts(results.risk_kind))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(figure, axes)
    caption = (
        f"The model after each round of run {run}. Without drift, its errors on the next period "
        "and on the latest rows differ only by chance. Bands are approximate 95% intervals."
    )
    return Picture("drift", figure, caption)
