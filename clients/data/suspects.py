"""Warnings of input columns that would make a result misleading."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from clients.data.dataset import Labels
from clients.protocol.errors import Note, warning
from clients.protocol.specs import Array, Column

_SAMPLE = 20_000
_FEWEST_ROWS = 20


def suspect_columns(x: Array, columns: Sequence[Column], y: Labels | Array) -> Iterator[Note]:
    """Yield a warning for each column that is an identifier or gives the label away."""
    stride = -(-len(x) // _SAMPLE)
    labels = (y.codes if isinstance(y, Labels) else y)[::stride]
    for column, sample in zip(columns, x[::stride].T, strict=True):
        known = ~np.isnan(sample)
        values = sample[known]
        if len(values) < _FEWEST_ROWS:
            continue
        if _is_identifier(column, values):
            reason = "looks like an identifier"
        elif _gives_away(column, values, labels[known]):
            reason = "gives the label away on its own"
        else:
            continue
        yield warning(
            f"column {column.name!r} {reason}. Unless it is a real input, set "
            f"drop-columns={column.name}."
        )


def _is_identifier(column: Column, values: Array) -> bool:
    if len(np.unique(values)) < 0.95 * len(values):
        return False
    named = re.search(r"(^|_)(id|index|nr|no|unnamed)(_|$)", column.name)
    counts = (values == values.round()).all() and (named or (np.diff(values) > 0).all())
    return column.kind == "category" or bool(counts)


def _gives_away(column: Column, values: Array, labels: Array) -> bool:
    if values.min() == values.max() or labels.min() == labels.max():
        return False
    if labels.dtype.kind == "f":
        return column.kind == "number" and bool(abs(np.corrcoef(values, labels)[0, 1]) > 0.999)
    distinct, groups = np.unique(values, return_inverse=True)
    counts = np.zeros((len(distinct), labels.max() + 1), np.int64)
    np.add.at(counts, (groups, labels), 1)
    totals = counts.sum(axis=0)
    if 10 * len(distinct) <= len(values):  # look the label up by the value
        right = counts.max(axis=1).sum()
    elif column.kind == "number":  # or tell it by one threshold
        below = counts.cumsum(axis=0)
        right = (below.max(axis=1) + (totals - below).max(axis=1)).max()
    else:
        return False
    return bool(len(values) - right <= 0.02 * (len(values) - totals.max()))
