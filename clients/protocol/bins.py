"""Bin edges for trees, from counts that clients can add.

Clients count their reserved rows on a grid. The first follows from the scaling alone: it is even
around the mean, for a column such as a year, and logarithmic around zero, for a skewed one. Each
further grid divides the cells that are still crowded, so the edges find any column's quantiles.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from clients.protocol.specs import Array, Scaling, Schema

MOST_BINS = 128
GRIDS = 3
Grid: TypeAlias = Sequence[Array]
"""For each input that is a number, the boundaries between its cells."""

_EVEN = (np.arange(-128, 128) + 0.5) / 32
_LOGARITHMIC = np.logspace(-20, 3, 369)
_CROWD = 10
"""A cell is divided from this many rows on, if they are more than a bin should have."""
_NEW_CELLS = 1024
_BEYOND = np.array([0, 0.5, 2])
"""Edges beyond the values that were counted, in deviations. The slice may have missed some."""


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
    grid: Grid, counts: Array, schema: Schema, scaling: Scaling
) -> tuple[tuple[float, ...], ...]:
    """Return `Task.edges`. A gap's own input has none, since each split has a way for gaps."""
    edges: list[tuple[float, ...]] = []
    numbers = zip(_by_input(grid, counts), grid, strict=True)
    for column in schema.columns:
        if column.kind == "category":
            edges += [(0.5,)] * column.value_width
        else:
            edges.append(_quantile_edges(*next(numbers), scaling.deviation[len(edges)]))
        edges += [()] * column.marks_gaps
    return tuple(edges)


def _quantile_edges(counts: Array, boundaries: Array, deviation: float) -> tuple[float, ...]:
    """Put edges half-way between cells that have values, at about equal shares of the rows.

    No edge lies close to a value that was counted, where rounding would decide a row's side.
    """
    if not len(filled := np.flatnonzero(counts > 0.5)):  # the slice has no value at all
        return tuple(np.sinh(np.linspace(-12, 12, MOST_BINS - 2)).tolist())
    lower = boundaries[(filled - 1).clip(0)]
    upper = boundaries[filled.clip(max=len(boundaries) - 1)]
    between = (upper[:-1] + lower[1:]) / 2
    below, above = (
        (between[0] - lower[0], upper[-1] - between[-1]) if len(between) else [deviation / 100] * 2
    )
    ends = [lower[0] - below - deviation * _BEYOND, upper[-1] + above + deviation * _BEYOND]
    if len(between) > (room := MOST_BINS - 1 - 2 * len(_BEYOND)):
        # A value that many rows share, such as 0, must not use up the edges.
        shares = np.minimum(counts[filled], counts.sum() / room).cumsum()
        wanted = np.linspace(0, shares[-1], room + 2)[1:-1]
        between = between[np.searchsorted(shares, wanted).clip(max=len(between) - 1)]
    elif 3 * (counts.round() == 1).sum() > len(filled):  # other rows will have values between these
        cells, parts = np.divmod(np.linspace(0, len(between), room + 2)[1:-1], 1)
        between = np.interp(cells + parts.clip(0.05, 0.95), range(len(filled)), (lower + upper) / 2)
    return tuple(np.unique(np.concatenate([between, *ends])).tolist())
