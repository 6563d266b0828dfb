"""A study's figures against its swept keys, and round by round, drawn for a paper."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedgen_flwr import bounds
from fedgen_flwr.analysis.claims import ChosenSetting
from fedgen_flwr.analysis.intervals import Estimate, of_trained_models
from fedgen_flwr.analysis.meanings import FIGURES
from fedgen_flwr.analysis.methods import as_served, method_key
from fedgen_flwr.analysis.rates import PREDICTED_SLOPES
from fedgen_flwr.analysis.statistics import Labelled, Sweep, megabytes
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.console import words
from fedgen_flwr.report.drawing import (
    COLOURS,
    Line,
    draw_lines,
    draw_series,
    label_axis,
    lines_along,
    scale_x,
)
from fedgen_flwr.report.finding import compared, main_key
from fedgen_flwr.report.picture import Picture
from fedgen_flwr.report.selection import Quantity, quantity, select

_USUAL_MARGIN = 0.2
"""The rate needs a margin above 0."""
AUTHORS_Q = 0.7
_MOST_COURSES = 4
_COURSE = ("population_risk", "empirical_risk", "generalization_error")
_PERIODS = {
    "empirical_risk": "training rows",
    "next_risk": "next period",
    "latest_risk": "latest rows",
}


def against_keys(results: StoredStudy) -> Iterator[Picture]:
    """Yield the figures that this study has the data for."""
    sweep = results.sweep
    if not (key := main_key(sweep)):
        return
    yield _risks(results, key)
    if "R" in sweep.keys and _within_theorem_4_1(results):
        yield _rate_shapes(results)
    if len(results.contraction):
        yield _contraction(replace(sweep, runs=results.contraction), key)
    for size in ("K", "n"):
        if size in sweep.keys and "excess_risk" in sweep.figures:
            yield _power_laws(sweep, size)


def _within_theorem_4_1(results: StoredStudy) -> bool:
    """Whether all clients train a two-class SVM on n rows each, in disjoint shards used once."""
    needed = {"schedule": "shards", "passes": 1, "per-round": 0}
    return (
        needed.items() <= results.config.items()
        and "margin_generalization_error" in results.runs
        and "model" not in results.sweep.keys
        and len(results.summary["classes"]) == 2
        and results.config["held-out"] not in ("plan", "checkpoint")
        and bool((results.runs["n"] > 0).all())
    )


def _lines(picture: Picture, groups: Iterable[Labelled], key: str) -> list[Line]:
    return lines_along(picture.first(len(COLOURS), list(groups), "lines"), key)


def _draw(picture: Picture, sweep: Sweep, key: str, panels: Sequence[Sequence[Quantity]]) -> None:
    """Draw some quantities in each panel, with a line for each combination of the other keys."""
    if sweep.has_intervals:
        picture.caption += " Bands or bars are 95% intervals."
    lines = _lines(picture, sweep.holding_all_but(key), key)
    for axes, shown in zip(picture.panels, panels, strict=True):
        draw_lines(axes, lines, *shown)
        scale_x(axes, key, lines)


def _risks(results: StoredStudy, key: str) -> Picture:
    """Each risk and gap against a swept key, and the leading bound beside the gap."""
    sweep, say = compared(results.sweep), Amounts(results.risk_kind)
    names = [f for f in sweep.main_figures if f in (*FIGURES, "population_auc", "membership")]
    names.sort(key=lambda name: name != "population_risk")
    panels = [[quantity(name, say)] for name in names]
    has_bound = "holdout" in list(results.certificates.get("name", ()))
    if has_bound and say.is_rate() and "generalization_error" in names:
        sweep, beside = select(results, ["generalization_error", "holdout"], {})
        names, panels = [*names, "bound"], [*panels, beside]
    picture = Picture("risks", f"The {say.noun} against {words(key)}", further=names[1:])
    _draw(picture, sweep, key, panels)
    return picture


def _rate_shapes(results: StoredStudy) -> Picture:
    """The gap of Theorem 4.1 beside its rate, which gets axes of its own.

    q depends on the size of a shard, so each setting takes its own estimate, if there are any.
    """
    picture = Picture(
        "rate",
        "The first panel has the gap that Theorem 4.1 of the first paper bounds",
        ". The other panels show how that bound grows with R. Its constants are unknown, so "
        "compare only the shapes.",
        further=["authors-q", "own-q"],
    )
    sweep, (gap, authors, own) = results.sweep, picture.panels
    runs, title = sweep.runs.assign(q=1.0), "q = 1, no contraction"
    if len(results.contraction):
        measured = results.contraction.groupby(list(sweep.keys))["q_mean"].mean().rename("q")
        runs = sweep.runs.join(measured, on=list(sweep.keys), how="inner")
        title = f"measured q, {measured.min():.2f} to {measured.max():.2f}"
    lines = _lines(picture, replace(sweep, runs=runs).holding_all_but("R"), "R")
    measured_gap = Quantity("margin_generalization_error", "population risk − margin loss", False)
    draw_lines(gap, lines, measured_gap)

    def rate(row: "pd.Series[Any]", q: float | None) -> Estimate:
        margin = results.value_in(row, "margin") or _USUAL_MARGIN
        bound = bounds.svm_rate(row["n"], row["K"], row["R"], q or row["q"], margin)
        return Estimate(bound.value)

    for axes, q, name in (
        (authors, AUTHORS_Q, f"the authors' q = {AUTHORS_Q}"),
        (own, None, title),
    ):
        for index, (_, x, points) in enumerate(lines):
            draw_series(axes, x, [rate(point.runs.iloc[0], q) for point in points], index)
        axes.set(ylabel=f"rate (shape only)\n{name}", yticks=[], ylim=(0, None))
    for axes in picture.panels:
        scale_x(axes, "R", lines)
    return picture


def _contraction(sweep: Sweep, key: str) -> Picture:
    """The estimates of q."""
    title = "By how much a round shrinks the distance between two runs"
    picture = Picture("contraction", title, further=["largest"])
    mean = Quantity("q_mean", "q, mean over rounds", is_rate=False)
    largest = Quantity("q_max", "q, largest over rounds", is_rate=False)
    _draw(picture, sweep, key, [[mean], [largest]])
    for axes in picture.panels:
        axes.ticklabel_format(axis="y", useOffset=False)
    return picture


def _power_laws(sweep: Sweep, key: str) -> Picture:
    """The excess risks on log-log axes, beside the predicted slopes."""
    title, rest = f"Excess risks against {key}", ". The dotted line has the predicted slope."
    picture = Picture(f"slopes-{key}", title, rest, further=["semi"])
    for axes in picture.panels:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(
            lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else ""
        )
    figures = ("excess_risk", "semi_excess_risk")
    _draw(picture, sweep, key, [[Quantity(name, words(name), False)] for name in figures])
    for axes, figure in zip(picture.panels, figures, strict=True):
        x, y = np.array(axes.lines[0].get_data())
        axes.plot(x, y[-1] * (x / x[-1]) ** PREDICTED_SLOPES[figure][key], "k:", linewidth=1)
    return picture


def learning_curves(chosen: ChosenSetting) -> Iterator[Picture]:
    """Yield the curves of the trials that were evaluated throughout, if there are any."""
    results = chosen.study
    finished = results.sweep.finished
    if not (sweep := results.learning_curves()):
        return
    say = Amounts(results.risk_kind)
    count, finished_count = sweep.runs["trial"].nunique(), finished["trial"].nunique()
    trials = f"{count} trial{'s' * (count > 1)}"
    if count < finished_count:
        trials = (
            f"the first {count} of {finished_count} trials, so the curves may end beside the "
            "tables' means"
        )
    if method_key(sweep):
        yield _methods(as_served(sweep), say, trials)
    yield _course(sweep, say, trials)
    if "drift_p" in finished and finished["drift_p"].count():
        yield _periods(chosen, say)


def _course(sweep: Sweep, say: Amounts, trials: str) -> Picture:
    figures = [name for name in _COURSE if name in sweep.runs]
    picture = Picture(
        "rounds",
        f"The {say.noun} after each round",
        f", over {trials}. The training rows are those that were trained on so far.",
        further=figures[1:],
    )
    settings = sorted(sweep.settings, key=lambda pair: -pair[1].runs["round"].max())
    longest = picture.first(_MOST_COURSES, settings, "settings, those with the most rounds,")
    lines = lines_along(longest, "round")
    for axes, figure in zip(picture.panels, figures, strict=True):
        draw_lines(axes, lines, quantity(figure, say))
        axes.set_xlabel("round")
    return picture


def _methods(sweep: Sweep, say: Amounts, trials: str) -> Picture:
    title = f"Each method's {say.noun} on new rows against rounds and traffic, over {trials}"
    picture = Picture("methods", title, further=["traffic"])
    if sweep.has_intervals:
        picture.caption += " Bands are 95% intervals."
    by_round, by_traffic = picture.panels
    for index, (name, x, points) in enumerate(_lines(picture, sweep.settings, "round")):
        risks = [runs.estimate("population_risk") for runs in points]
        draw_series(by_round, x, risks, index, name.replace(f"{method_key(sweep)}=", ""))
        draw_series(by_traffic, list(map(megabytes, points)), risks, index)
    for axes, name in ((by_round, "round"), (by_traffic, "traffic (MB)")):
        axes.set(xlabel=name, ylim=(max(0, axes.get_ylim()[0]), None))
        label_axis(axes.yaxis, quantity("population_risk", say))
    return picture


def _periods(chosen: ChosenSetting, say: Amounts) -> Picture:
    results = chosen.study
    run = pd.concat([chosen.sweep.runs, results.runs]).dropna(subset="drift_p")["run"].iloc[0]
    rounds = results.rounds[results.rounds["run"] == run].dropna(subset="next_risk")
    picture = Picture(
        "drift",
        f"The model after each round of run {run}",
        ". Without drift, its errors on the next period and on the latest rows differ only by "
        "chance. Bands are approximate 95% intervals.",
    )
    (axes,), limits = picture.panels, results.sweep.meaning("risk").limits
    for index, (name, heading) in enumerate(_PERIODS.items()):
        points = [
            of_trained_models(np.array([row[name]]), row.get(f"{name}_se", np.nan), 1, limits)
            for row in rounds.to_dict("records")
        ]
        draw_series(axes, list(rounds["round"]), points, index, heading)
    axes.set_xlabel("round")
    label_axis(axes.yaxis, quantity("risk", say))
    return picture
