"""A study's figures, drawn for a paper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clients.protocol.arrays import Array
from fedgen_flwr import bounds
from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.meanings import FIGURES, GAPS
from fedgen_flwr.analysis.rates import PREDICTED_SLOPES
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report import curves, sites
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import words
from fedgen_flwr.report.drawing import (
    COLOURS,
    Picture,
    add_legend,
    draw_series,
    drawable,
    label_errors,
    make_panels,
    scale_x,
)
from fedgen_flwr.report.finding import compared, main_key
from fedgen_flwr.report.text import printable

_MOST_PANELS = 6
"""The tables have the measures that do not fit."""

_NUMBERS = Amounts("squared error")
AUTHORS_Q = 0.7


def pictures(results: StoredStudy) -> Iterator[Picture]:
    """Yield the figures that this study has the data for. Draw them under `drawing.STYLE`."""
    sweep = results.sweep
    if key := main_key(sweep):
        yield risks_against(compared(sweep), key, Amounts(results.risk_kind))
    yield from curves.pictures(results)
    if counts := results.summary.get("class_counts"):
        yield clients_classes(np.array(counts), results.summary["classes"])
    if "R" in sweep.keys and _within_theorem_4_1(results):
        yield rate_shapes(sweep, results.config["margin"], results.contraction)
    if len(results.contraction) and key:
        yield contraction(replace(sweep, runs=results.contraction), key)
    for size in ("K", "n"):
        if size in sweep.keys and "excess_risk" in sweep.figures:
            yield power_laws(sweep, size)
    has_clients = "unseen_risk" in sweep.figures or "guess_risk" in results.clients
    if has_clients and results.clients["risk"].notna().any():  # secure sums give none
        yield over_clients(results)
    yield from sites.pictures(results)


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


def _lines(
    sweep: Sweep, key: str, figures: Sequence[str], say: Amounts = _NUMBERS, *, log: bool = False
) -> tuple[Figure, list[Axes], str]:
    """Draw a panel for each figure, with a line for each combination of the other keys."""
    figure, panels = make_panels(len(figures))
    groups = list(sweep.holding_all_but(key))
    for index, (others, group) in enumerate(groups[: len(COLOURS)]):
        settings = list(group.split([key]))
        x = [labels[key] for labels, _ in settings]
        for axes, name in zip(panels, figures, strict=True):
            draw_series(
                axes, x, [runs.estimate(name) for _, runs in settings], index, label(others)
            )
            scale_x(axes, key, x, log=log)
            label_errors(axes.yaxis, name, say)
    for axes, name in zip(panels, figures, strict=True):
        if name not in GAPS and not log:  # an interval may reach below zero, but no risk
            axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))
    if len(groups) > 1:
        add_legend(figure, panels[0])
    remark = " Bands or bars are 95% intervals." if sweep.has_intervals else ""
    if len(groups) > len(COLOURS):
        remark += f" Only the first {len(COLOURS)} of {len(groups)} lines are drawn."
    return figure, panels, remark


def risks_against(sweep: Sweep, key: str, say: Amounts) -> Picture:
    """Each risk and gap against a swept key. The second panel has the population risk."""
    shown = [f for f in sweep.main_figures if f in FIGURES or f in ("population_auc", "membership")]
    figure, panels, remark = _lines(sweep, key, shown[:_MOST_PANELS], say)
    return Picture("risks", figure, f"The {say.noun} against {words(key)}.{remark}", panels)


def rate_shapes(sweep: Sweep, theta: object, estimates: pd.DataFrame) -> Picture:
    """The gap of Theorem 4.1 beside its rate, which gets axes of its own.

    q depends on the size of a shard, so each setting takes its own from `estimates`, if any.
    """
    figure, panels = make_panels(3)
    runs, title = sweep.runs.assign(q=1.0), "q = 1, no contraction"
    if len(estimates):
        measured = estimates.groupby(list(sweep.keys))["q_mean"].mean().rename("q")
        runs = sweep.runs.join(measured, on=list(sweep.keys), how="inner")
        title = f"measured q, {measured.min():.2f} to {measured.max():.2f}"
    panels[1].set_title(f"the authors' q = {AUTHORS_Q}")
    panels[2].set_title(title)
    groups = replace(sweep, runs=runs).holding_all_but("R")
    for index, (others, group) in enumerate(islice(groups, len(COLOURS))):
        settings = [setting for _, setting in group.split(["R"])]
        rows = [setting.runs.iloc[0] for setting in settings]
        x, margin = [int(row["R"]) for row in rows], float(others.get("margin", theta)) or 0.2
        gaps = [setting.estimate("margin_generalization_error") for setting in settings]
        draw_series(panels[0], x, gaps, index, label(others))
        for axes, fixed in zip(panels[1:], (AUTHORS_Q, None), strict=True):
            rates = [
                bounds.svm_rate(row["n"], row["K"], row["R"], fixed or row["q"], margin)
                for row in rows
            ]
            draw_series(
                axes, x, [Estimate(rate.value, np.nan, np.nan, 1) for rate in rates], index, ""
            )
            axes.set(ylabel="rate (shape only)", yticks=[])
        for axes in panels:
            scale_x(axes, "R", x)
    for axes in panels[1:]:
        axes.set_ylim(bottom=0)
    panels[0].set_ylabel("population risk − margin loss")
    if len(sweep.keys) > 1:
        add_legend(figure, panels[0])
    caption = (
        "The first panel has the gap that Theorem 4.1 of the first paper bounds. The other panels "
        "show how that bound grows with R. Its constants are unknown, so compare only the shapes."
    )
    return Picture("rate", figure, caption, panels)


def contraction(sweep: Sweep, key: str) -> Picture:
    """The estimates of q."""
    figure, panels, remark = _lines(sweep, key, ["q_mean", "q_max"])
    for axes, name in zip(panels, ("mean over rounds", "largest over rounds"), strict=True):
        axes.set_ylabel(f"q, {name}")
        axes.ticklabel_format(axis="y", useOffset=False)
    return Picture(
        "contraction",
        figure,
        f"By how much a round shrinks the distance between two runs.{remark}",
        panels,
    )


def power_laws(sweep: Sweep, key: str) -> Picture:
    """The excess risks on log-log axes, beside the predicted slopes."""
    names = ("excess_risk", "semi_excess_risk")
    figure, panels, remark = _lines(sweep, key, names, log=True)
    for axes, name in zip(panels, names, strict=True):
        x, y = np.array(axes.lines[0].get_data())
        axes.plot(
            x, y[-1] * (x / x[-1]) ** PREDICTED_SLOPES[name][key], ":", color="black", linewidth=1
        )
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(
            lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else ""
        )
    return Picture(
        f"slopes-{key}",
        figure,
        f"Excess risks against {key}. The dotted line has the predicted slope.{remark}",
        panels,
    )


def over_clients(results: StoredStudy) -> Picture:
    """The distribution of the risk over clients, and the worst served."""
    labels, setting = chosen_setting(results)
    clients = results.clients[results.clients["run"].isin(setting.runs["run"])]
    figure = Figure((7, 2.8), layout="constrained")
    spread, worst = figure.subplots(1, 2)
    colours = {"participant": COLOURS[0], "unseen": COLOURS[1]}
    for role, rows in clients.dropna(subset="risk").groupby("role"):
        spread.ecdf(rows["risk"], label=role, color=colours[str(role)])
    say = Amounts(results.risk_kind)
    for axes in (spread, worst):
        label_errors(axes.xaxis, "risk", say)
    spread.set(xlabel=f"a client's {say.noun}", ylabel="share of clients at or below")
    spread.legend(loc="lower right")
    # A dealt client is another one in each trial, so only named clients are averaged.
    if "guess_risk" not in clients:
        clients = clients[clients["run"] == clients["run"].iloc[0]]
    top = clients.groupby(["client", "role"])["risk"].mean().dropna().nlargest(8)[::-1]
    worst.barh(range(len(top)), top.to_numpy(), color=[colours[role] for _, role in top.index])
    names, fonts, remark = drawable([printable(name)[:24] for name, _ in top.index])
    worst.set_yticks(range(len(top)), names, fontfamily=fonts)
    worst.set(xlabel=f"{say.noun} of the worst-served clients")
    where = f" at {label(labels)}" if labels else ""
    caption = (
        f"The {say.noun} over clients{where}: participants on their held-out rows, unseen clients "
        "on all of theirs."
    )
    if len(setting.runs) > 1:
        caption += " The curves count each client once in every run."
    return Picture("clients", figure, caption + remark, (spread, worst))


def clients_classes(counts: Array, classes: Sequence[str]) -> Picture:
    """How many rows of each class the clients have, from `counts` [clients, classes]."""
    figure = Figure((4.5, 2.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(counts.T, aspect="auto", cmap="Blues", interpolation="none", vmin=0)
    figure.colorbar(image, label="rows")
    step = -(-len(classes) // 13)
    names, fonts, remark = drawable([printable(name)[:16] for name in classes[::step]])
    axes.set_yticks(range(0, len(classes), step), names, fontfamily=fonts)
    axes.set(xlabel="client", ylabel="class")
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    caption = f"The classes of {len(counts)} clients of the first run.{remark}"
    return Picture("classes", figure, caption)
