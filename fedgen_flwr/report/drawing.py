"""The style and the parts that all figures share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from clients.protocol.arrays import Array
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import words

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a client may be named with a dollar sign
    "pdf.fonttype": 42,
    "figure.dpi": 170,
}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_MARKERS = "osD^vP*X"


@dataclass(frozen=True)
class Picture:
    """A figure, its file's name and its caption. A page shows the `panels` apart, if it has any."""

    name: str
    figure: Figure
    caption: str
    panels: Sequence[Axes] = ()


def make_panels(count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with so many panels, three to a row."""
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((3.1 * max(columns, 1.4), 2.6 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def draw_series(
    axes: Axes, x: Sequence[Any], points: Sequence[Estimate], index: int, name: str
) -> None:
    """Draw a line with its band, or for values that are words, points with their bars."""
    mean, low, high = np.array([(p.mean, p.low, p.high) for p in points]).T
    colour, marker = COLOURS[index], _MARKERS[index] if len(x) <= 20 else ""
    if isinstance(x[0], str | bool):
        at = np.arange(len(x)) + 0.06 * index
        bars = [mean - low, high - mean]
        axes.errorbar(at, mean, bars, fmt=marker, color=colour, capsize=3, label=name)
        names = [str(value).rpartition(":")[2] for value in x]  # a plug-in goes by its class
        axes.set_xticks(range(len(x)), names, rotation=25 if len(x) > 2 else 0)
        axes.margins(x=0.3)
        return
    order = np.argsort(x)
    at = _placed(np.array(x)[order])
    axes.plot(
        at, mean[order], marker=marker, markersize=3.5, linewidth=1.3, color=colour, label=name
    )
    axes.fill_between(at, low[order], high[order], color=colour, alpha=0.17, linewidth=0)


def _placed(values: Array) -> Array:
    """Give `epsilon=inf` a place to the right of the other values."""
    return np.where(np.isinf(values), 4 * values[np.isfinite(values)].max(), values)


def scale_x(axes: Axes, key: str, values: Sequence[Any], *, log: bool = False) -> None:
    """Label the x axis of a key, and make it logarithmic if the values call for that."""
    axes.set_xlabel(
        {"R": "rounds R", "K": "clients K", "n": "rows per client n"}.get(key, words(key))
    )
    if isinstance(values[0], str | bool):
        return
    if min(values) > 0 and (log or key == "epsilon" or max(values) > 20 * min(values)):
        axes.set_xscale("log")
        ticks = sorted(values)[:: -(-len(values) // 8)]
        places = _placed(np.array(sorted(values)))[:: -(-len(values) // 8)]
        axes.set_xticks(places, [f"{value:g}".replace("inf", "no noise") for value in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    elif isinstance(values[0], int):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def add_legend(figure: Figure, axes: Axes) -> None:
    """Name the lines above each panel, since a page shows the panels apart."""
    handles, names = axes.get_legend_handles_labels()
    columns = 2 if max(map(len, names), default=0) < 15 else 1
    for panel in (panel for panel in figure.axes if not panel.get_title()):
        panel.legend(
            handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0
        )
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, height * (1 + 0.07 * math.ceil(len(names) / columns)))


def label_errors(axis: Axis, figure: str, say: Amounts) -> None:
    """Label an axis of a column, with the papers' term for it too."""
    name = "generalization error" if figure == "generalization_error" else say.name(figure)
    has_term = figure in ("empirical_risk", "population_risk", "unseen_risk")
    axis.set_label_text(f"{name}\n({words(figure)})" if has_term else name)
    if say.is_rate(figure):
        axis.set_major_formatter(lambda value, _: f"{round(100 * value, 6) + 0:g}%")


_OWN_FONT = "DejaVu Sans"


def font_families(text: str) -> list[str] | None:
    """Return installed fonts that together can draw a text, or None if there are none."""
    families, missing = [], set(map(ord, text)) - {ord("\n")}
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != _OWN_FONT)
    for font in fonts:
        regular = font.style == "normal" and font.weight in (400, "normal")
        # Matplotlib's "Last Resort" font has every character, each drawn as a box.
        if regular and "Last Resort" not in font.name and missing & _characters(font.fname):
            families.append(font.name)
            missing -= _characters(font.fname)
        if not missing:
            return families or [_OWN_FONT]
    return None


def drawable(names: Sequence[str]) -> tuple[list[str], list[str], str]:
    """Return labels for names, the fonts that draw them, and a sentence for the caption.

    A name that no installed font can draw is numbered, and the caption says which it is.
    """
    numbers = {name: f"#{at}" for at, name in enumerate(dict.fromkeys(names), 1)}
    hidden = {name: number for name, number in numbers.items() if font_families(name) is None}
    labels = [hidden.get(name, name) for name in names]
    key = ", ".join(f"{number} is {name}" for name, number in hidden.items())
    caption = f" No installed font can draw some of the names: {key}." if hidden else ""
    return labels, font_families("".join(labels)) or [_OWN_FONT], caption


@cache
def _characters(file: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(file).get_charmap())
