"""Warnings of input columns that would make a result misleading."""

import re
from collections.abc import Iterator

import numpy as np

from clients.data.dataset import Dataset
from clients.protocol.errors import Note, as_typed, warning
from clients.protocol.specs import Array, Column, DataSpec

_SAMPLE = 20_000
_FEWEST_ROWS = 20
_USUAL_CODES = re.compile(r"-?(9+|9+[78]|88+|77+)(\.9+)?|-1|0")


def suspect_columns(dataset: Dataset, spec: DataSpec) -> Iterator[Note]:
    """Warn of each input that is an identifier, gives the label away, or has a code for a gap."""
    stride = -(-len(dataset.x) // _SAMPLE)
    labels = dataset.targets[::stride]
    for column, whole in zip(dataset.vetted or dataset.columns, dataset.x.T, strict=True):
        known = ~np.isnan(whole[::stride])
        values = whole[::stride][known]
        if len(values) < _FEWEST_ROWS or not column.width:
            continue
        if _is_identifier(column, values) or column.name == dataset.repeats.identifier:
            yield _advice_to_drop(column, "looks like an identifier", spec)
        elif _gives_away(column, values, labels[known]):
            yield _advice_to_drop(column, "gives the label away on its own", spec)
        elif column.kind == "number" and (code := _missing_code(whole[~np.isnan(whole)])):
            pairs = ",".join(filter(None, [spec.missing, f"{column.name}={code}"]))
            text = (
                f"{column.name!r} has the value {code}, far from all its others. If that stands "
                f"for a missing value, set {as_typed('missing', pairs)}."
            )
            # A zero that stands apart is often meant, as an income of none is.
            yield Note(f"Column {text}") if code == "0" else warning(f"column {text}")


def _advice_to_drop(column: Column, reason: str, spec: DataSpec) -> Note:
    names = ",".join(filter(None, [spec.drop_columns, column.name]))
    return warning(
        f"column {column.name!r} {reason}. Unless it is a real input, set "
        f"{as_typed('drop-columns', names)}."
    )


def _missing_code(values: Array) -> str:
    """Return the lowest or highest value if it is a usual code, and stands apart from the rest."""
    for end in (values.min(), values.max()):
        if not _USUAL_CODES.fullmatch(code := f"{end:.8g}" if end % 1 == 0 else f"{end:.6g}"):
            continue
        rest = values[values != end]
        if (distinct := len(np.unique(rest))) < 2:
            continue
        gap = np.abs(rest - end).min()
        is_beyond_range = abs(end) > 1 and gap > np.ptp(rest)
        is_set_apart = gap > rest.std() or end < 0 <= rest.min()
        if is_beyond_range or (is_set_apart and distinct >= 10 and len(values) - len(rest) >= 5):
            return code
    return ""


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
