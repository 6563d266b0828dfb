"""Bin edges for trees, from counts that clients can add.

Clients count their reserved rows on a fine grid, which follows from the scaling alone. It is even
around the mean, for a column such as a year, and logarithmic around zero, for a skewed one.
"""

import numpy as np

from clients.protocol.specs import Array, Scaling, Schema

MOST_BINS = 128
_EVEN = (np.arange(-256, 256) + 0.5) / 64
_LOGARITHMIC = np.logspace(-5, 3, 512)
_BEYOND = np.array([0, 0.5, 2])
"""Edges beyond the values that were counted, in deviations. The slice may have missed some."""


def grid(scaling: Scaling, at: int) -> Array:
    """Return the boundaries between the cells of one input."""
    mean, deviation = scaling.mean[at], scaling.deviation[at]
    parts = [mean + deviation * _EVEN, deviation * _LOGARITHMIC, -deviation * _LOGARITHMIC]
    return np.sort(np.concatenate(parts))


def count_on_grid(x: Array, schema: Schema, scaling: Scaling) -> Array:
    """Return [inputs that are numbers, cells] for raw rows."""
    counts = np.zeros((len(schema.number_inputs), len(grid(scaling, 0)) + 1))
    for own, at in zip(counts, schema.number_inputs, strict=True):
        cells = np.searchsorted(grid(scaling, at), x[~np.isnan(x[:, at]), at], side="right")
        own += np.bincount(cells, minlength=len(own))
    return counts


def bin_edges(counts: Array, schema: Schema, scaling: Scaling) -> tuple[tuple[float, ...], ...]:
    """Return `Task.edges`. A gap's own input has none, since each split has a way for gaps."""
    edges: list[tuple[float, ...]] = []
    numbers = iter(counts)
    for column in schema.columns:
        if column.kind == "category":
            edges += [(0.5,)] * column.value_width
        else:
            at = len(edges)
            edges.append(_quantile_edges(next(numbers), grid(scaling, at), scaling.deviation[at]))
        edges += [()] * column.marks_gaps
    return tuple(edges)


def _quantile_edges(counts: Array, boundaries: Array, deviation: float) -> tuple[float, ...]:
    """Put edges half-way between cells that have values, at about equal shares of the rows."""
    if not len(filled := np.flatnonzero(counts > 0.5)):  # the slice has no value at all
        return tuple(np.sinh(np.linspace(-12, 12, MOST_BINS - 2)).tolist())
    lower, upper = (
        boundaries[(filled - 1).clip(0)],
        boundaries[filled.clip(max=len(boundaries) - 1)],
    )
    between = (upper[:-1] + lower[1:]) / 2
    if len(between) > (room := MOST_BINS - 1 - 2 * len(_BEYOND)):
        # A value that many rows share, such as 0, must not use up the edges.
        shares = np.minimum(counts[filled], counts.sum() / room).cumsum()
        wanted = np.linspace(0, shares[-1], room + 2)[1:-1]
        between = between[np.searchsorted(shares, wanted).clip(max=len(between) - 1)]
    elif 3 * (counts == 1).sum() > len(filled):  # other rows will have values between these
        places = np.linspace(0, len(between), room + 2)[1:-1]
        between = np.interp(places, range(len(filled)), (lower + upper) / 2)
    ends = [lower[0] - deviation * _BEYOND, upper[-1] + deviation * _BEYOND]
    return tuple(np.unique(np.concatenate([between, *ends])).tolist())
