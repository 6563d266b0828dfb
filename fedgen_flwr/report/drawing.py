"""The lines and axes that the figures share."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, NullLocator

from clients.protocol.arrays import Array
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.statistics import Labelled, Sweep, label
from fedgen_flwr.report.console import words
from fedgen_flwr.report.selection import Quantity

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
MARKERS = "osD^vP*X"
_X_LABELS = {"R": "rounds R", "K": "clients K", "n": "rows per client n"}
_MOST_TICKS = 8
_LEGEND_POINTS, _LEGEND_WIDTH = 7, 48
"""The size of a legend's text, and how many such characters fit above a panel."""
_LINE_STYLES = ("-", "--", ":", "-.")


class Line(NamedTuple):
    """The values of a column, and the runs at each."""

    name: str
    x: list[Any]
    points: Sequence[Sweep]


def lines_along(groups: Iterable[Labelled], key: str) -> list[Line]:
    """Return a line for each labelled group of runs."""
    lines = []
    for labels, group in groups:
        points = group.by(key)
        lines.append(Line(label(labels), list(points), list(points.values())))
    return lines


def draw_lines(axes: Axes, lines: Sequence[Line], *shown: Quantity) -> None:
    """Draw each quantity along each line. Lines differ in colour, and quantities in dashes."""
    for one, dashes in zip(shown, cycle(_LINE_STYLES)):
        for index, (name, x, points) in enumerate(lines):
            own_name = name if one is shown[0] else ""
            draw_series(axes, x, list(map(one.of, points)), index, own_name, dashes)
        if len(shown) > 1:
            face = None if one is shown[0] else "white"
            axes.plot([], [], f"ko{dashes}", ms=3.5, mfc=face, linewidth=1, label=one.heading)
    label_axis(axes.yaxis, shown[0])
    if len(measured := [one.heading for one in shown if not one.is_bound]) > 1:
        first_words = {heading.split()[0] for heading in measured}
        axes.set_ylabel(first_words.pop() if len(first_words) == 1 else "")
    # The axis's margin may reach below zero, but no risk does.
    if all(lines[0].points[0].meaning(one.column).limits[0] == 0 for one in shown):
        axes.set_ylim(bottom=max(axes.get_ylim()[0], 0))


def add_legend(axes: Axes, source: Axes) -> None:
    """Name the lines of `source` above `axes`."""
    handles, names = source.get_legend_handles_labels()
    short = [re.sub(r"[\w.]+:(?=\w)", "", name) for name in names]  # of module:factory
    if len(set(short)) == len(names):
        names = short
    if names:
        lengths = np.array([len(name) + 5 for name in names])  # with the line before each
        widths = {
            count: sum(part.max(initial=0) for part in np.array_split(lengths, count))
            for count in (3, 2)
        }
        columns = next((count for count in widths if widths[count] <= _LEGEND_WIDTH), 1)
        axes.legend(
            handles,
            names,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=columns,
            fontsize=_LEGEND_POINTS,
        )


def draw_series(
    axes: Axes,
    x: Sequence[Any],
    points: Sequence[Estimate],
    index: int,
    name: str = "",
    dashes: str = "-",
) -> None:
    """Draw a line with its band, or for values that are words, points with their bars."""
    mean, low, high = np.array([point.figures for point in points]).T
    style: Any = {"color": COLOURS[index], "marker": MARKERS[index], "label": name}
    if dashes != "-":
        style["markerfacecolor"] = "white"
    if isinstance(x[0], str | bool):
        at = np.arange(len(x)) + 0.06 * index
        axes.errorbar(at, mean, [mean - low, high - mean], linestyle="", capsize=3, **style)
        names = [str(value).rpartition(":")[2] for value in x]  # a plug-in goes by its class
        axes.set_xticks(range(len(x)), names, rotation=25 if len(x) > 2 else 0)
        axes.margins(x=0.3)
        return
    order = np.argsort(x)
    at = _placed(sorted(x))
    axes.plot(
        at, mean[order], dashes, markersize=3.5 if len(x) <= 20 else 0, linewidth=1.3, **style
    )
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


def label_axis(axis: Axis, shown: Quantity) -> None:
    """Give an axis the quantity's heading, and percentages if it is a rate."""
    axis.set_label_text(shown.heading)
    if shown.is_rate:
        axis.set_major_formatter(lambda value, _: f"{round(100 * value, 6) + 0:g}%")
