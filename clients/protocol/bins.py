"""Bin edges for trees, from counts that clients can add.

Clients count their reserved rows on a grid. The first follows from the scaling alone: it is even
around the mean, for a column such as a year, and logarithmic around zero, for a skewed one. Each
further grid divides the cells that are still crowded, so the edges find any column's quantiles.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.data import Scaling, Schema
from clients.protocol.histograms import merged_bins

MOST_BINS = 128
GRIDS = 3
Grid: TypeAlias = Sequence[Array]
"""For each input that is a number, the boundaries between its cells."""

_EVEN = (np.arange(-128, 128) + 0.5) / 32
_LOGARITHMIC = np.logspace(-20, 3, 369)
_CROWD = 10
"""A cell is divided from this many rows on, if they are more than a bin should have."""
_NEW_CELLS = 1024
_BEYOND = np.array([0.3, 1.1, 2.9, 7.1, 19, 53])
"""Edges beyond the outermost quantiles, in widths of the range next to them."""
_WITHOUT_QUANTILES = np.sinh(np.linspace(-4.5, 4.5, 30))
"""The edges of a column with too few values, in deviations from its mean."""


def first_grid(schema: Schema, scaling: Scaling) -> Grid:
    """Return the grid that needs no counts."""
    grid = []
    for at in schema.number_inputs:
        mean, deviation = scaling.mean[at], scaling.deviation[at]
        parts = [mean + deviation * _EVEN, deviation * _LOGARITHMIC, -deviation * _LOGARITHMIC]
        grid.append(np.sort(np.concatenate(parts)))
    return grid


def count_on_grid(x: Array, schema: Schema, grid: Grid) -> Array:
    """Count raw rows in the cells of one input after another, [cells]."""
    counts: list[Array] = [np.zeros(0)]
    for at, boundaries in zip(schema.number_inputs, grid, strict=True):
        cells = np.searchsorted(boundaries, x[~np.isnan(x[:, at]), at], side="right")
        counts.append(np.bincount(cells, minlength=len(boundaries) + 1))
    return np.concatenate(counts)


def finer_grid(grid: Grid, counts: Array) -> Grid:
    """Return a grid with each crowded cell divided by its share, and the empty cells merged."""
    finer = []
    for boundaries, own in zip(grid, _by_input(grid, counts), strict=True):
        is_filled = own > 0.5
        parts = [boundaries[is_filled[:-1] | is_filled[1:]], boundaries[:1]]
        for cell in np.flatnonzero(own[1:-1] > max(_CROWD - 0.5, own.sum() / MOST_BINS)):
            pieces = round(_NEW_CELLS * own[cell + 1] / own.sum())
            parts.append(np.linspace(boundaries[cell], boundaries[cell + 1], pieces + 1))
        finer.append(np.unique(np.concatenate(parts)))
    return finer


def _by_input(grid: Grid, counts: Array) -> list[Array]:
    return np.split(counts, np.cumsum([len(boundaries) + 1 for boundaries in grid]))[:-1]


def bin_edges(
    grid: Grid, counts: Array, schema: Schema, scaling: Scaling, least: int
) -> tuple[tuple[float, ...], ...]:
    """Return `Task.edges`. A gap's own input has none, since each split has a way for gaps."""
    edges: list[tuple[float, ...]] = []
    numbers = zip(_by_input(grid, counts), grid, strict=True)
    for column in schema.columns:
        if column.kind == "category":
            edges += [(0.5,)] * column.value_width
        else:
            usual = scaling.mean[len(edges)] + scaling.deviation[len(edges)] * _WITHOUT_QUANTILES
            edges.append(tuple(_quantile_edges(*next(numbers), usual, least).tolist()))
        edges += [()] * column.marks_gaps
    return tuple(edges)


def _quantile_edges(counts: Array, boundaries: Array, usual: Array, least: int) -> Array:
    """Return edges at quantiles with `least` people between them, and others drawn from those.

    A model stores its edges, so none may mark where one person's value lies. `usual` has edges
    that need no counts, for a column with too few quantiles.
    """
    filled = np.flatnonzero(counts)
    lower = boundaries[(filled - 1).clip(0)]
    upper = boundaries[filled.clip(max=len(boundaries) - 1)]
    room = MOST_BINS - 1 - 2 * len(_BEYOND)
    # A value that many rows share, such as 0, must not use up the edges.
    fewest = max(least, np.minimum(counts, counts.sum() / room).sum() / room)
    starts = np.flatnonzero(np.diff(merged_bins(counts[None, filled], fewest))) + 1
    # Half-way between two values, so that rounding decides no row's side.
    quantiles = (upper[starts - 1] + lower[starts]) / 2
    if len(quantiles) < 2:
        is_two_valued = len(filled) == 2 and len(quantiles)
        return quantiles if is_two_valued else np.union1d(quantiles, usual)
    widths, has_several = np.diff(quantiles), np.diff(starts) > 1
    parts = min((room - len(quantiles)) // max(has_several.sum(), 1), 8)
    shares = (np.arange(parts) + 1 / np.e) / max(parts, 1)
    between = quantiles[:-1][has_several, None] + np.outer(widths[has_several], shares)
    ends = quantiles[0] - widths[0] * _BEYOND, quantiles[-1] + widths[-1] * _BEYOND
    return np.unique(np.concatenate([quantiles[:room], between.ravel(), *ends]))
