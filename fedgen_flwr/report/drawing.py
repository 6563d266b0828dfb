"""The lines and axes that the figures share."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, NullLocator

from clients.protocol.arrays import Array
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.meanings import GAPS
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.console import words
from fedgen_flwr.report.picture import Picture

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
MARKERS = "osD^vP*X"
_X_LABELS = {"R": "rounds R", "K": "clients K", "n": "rows per client n"}
_MOST_TICKS = 8


class Line(NamedTuple):
    """The values of a column, and the runs at each."""

    name: str
    x: list[Any]
    points: Sequence[Sweep]


def lines_along(
    picture: Picture, groups: Iterable[tuple[dict[str, Any], Sweep]], key: str
) -> list[Line]:
    """Return a line for each labelled group of runs, as far as the picture has colours."""
    lines = []
    for labels, group in picture.first(len(COLOURS), list(groups), "lines"):
        places, points = zip(*group.split([key]), strict=True)
        lines.append(Line(label(labels), [place[key] for place in places], points))
    return lines


def draw_lines(axes: Axes, lines: Sequence[Line], figure: str, say: Amounts) -> None:
    """Draw the mean of a figure along each line."""
    for index, (name, x, points) in enumerate(lines):
        draw_series(axes, x, [runs.estimate(figure) for runs in points], index, name)
    label_errors(axes.yaxis, figure, say)
    # The axis's margin may reach below zero, but no risk does.
    if figure not in GAPS and axes.get_ylim()[0] < 0:
        axes.set_ylim(bottom=0)


def draw_series(
    axes: Axes, x: Sequence[Any], points: Sequence[Estimate], index: int, name: str = ""
) -> None:
    """Draw a line with its band, or for values that are words, points with their bars."""
    mean, low, high = np.array([(p.mean, p.low, p.high) for p in points]).T
    style: Any = {"color": COLOURS[index], "marker": MARKERS[index], "label": name}
    if isinstance(x[0], str | bool):
        at = np.arange(len(x)) + 0.06 * index
        axes.errorbar(at, mean, [mean - low, high - mean], linestyle="", capsize=3, **style)
        names = [str(value).rpartition(":")[2] for value in x]  # a plug-in goes by its class
        axes.set_xticks(range(len(x)), names, rotation=25 if len(x) > 2 else 0)
        axes.margins(x=0.3)
        return
    order = np.argsort(x)
    at = _placed(sorted(x))
    axes.plot(at, mean[order], markersize=3.5 if len(x) <= 20 else 0, linewidth=1.3, **style)
    axes.fill_between(at, low[order], high[order], color=COLOURS[index], alpha=0.17, linewidth=0)
    if isinstance(x[0], int):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _placed(values: Sequence[float]) -> Array:
    """Give `epsilon=inf` a place to the right of the other values."""
    return np.nan_to_num(values, posinf=4 * max(filter(math.isfinite, values), default=1))


def scale_x(axes: Axes, key: str, lines: Sequence[Line]) -> None:
    """Label the x axis of a swept key, and make it logarithmic if that suits the lines."""
    axes.set_xlabel(_X_LABELS.get(key, words(key)))
    values = sorted({value for line in lines for value in line.x})
    if isinstance(values[0], str | bool) or values[0] <= 0:
        return
    if axes.get_yscale() == "log" or key == "epsilon" or values[-1] > 20 * values[0]:
        axes.set_xscale("log")
        step = math.ceil(len(values) / _MOST_TICKS)
        names = [f"{value:g}".replace("inf", "no noise") for value in values]
        axes.set_xticks(_placed(values)[::step], names[::step])
        axes.xaxis.set_minor_locator(NullLocator())


def label_errors(axis: Axis, figure: str, say: Amounts) -> None:
    """Label an axis of a column, with the papers' term for it too."""
    name = "generalization error" if figure == "generalization_error" else say.name(figure)
    has_term = figure in ("empirical_risk", "population_risk", "unseen_risk")
    axis.set_label_text(f"{name}\n({words(figure)})" if has_term else name)
    if say.is_rate(figure):
        axis.set_major_formatter(lambda value, _: f"{round(100 * value, 6) + 0:g}%")
