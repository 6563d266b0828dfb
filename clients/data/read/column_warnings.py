"""Warnings of input columns that would make a result misleading."""

import re
from collections.abc import Iterator

import numpy as np

from clients.data.dataset import Dataset
from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import Column, DataSpec
from clients.protocol.errors import Note, as_typed, warning

_SAMPLE = 20_000
_FEWEST_ROWS = 20


def suspect_columns(dataset: Dataset, spec: DataSpec) -> Iterator[Note]:
    """Warn of each input that is an identifier, or gives the label away."""
    stride = -(-len(dataset.x) // _SAMPLE)
    labels, reasons = dataset.targets[::stride], {}
    for column, whole in zip(dataset.vetted or dataset.columns, dataset.x.T, strict=True):
        values = whole[::stride]
        if (~np.isnan(values)).sum() < _FEWEST_ROWS or not column.width:
            continue
        if is_identifier(column, whole) or column.name == dataset.repeats.identifier:
            reasons[column.name] = "looks like an identifier"
        elif _gives_away(column, values, labels):
            reasons[column.name] = "gives the label away on its own"

    for name, reason in reasons.items():
        advice = _adding(name, "drop-columns", spec.drop_columns, len(reasons))
        text = f"column {name!r} {reason}. Unless it is a real input, {advice}."
        yield warning(text, quotes_no_cell=True)


def ask_about_codes(entries: list[str], spec: DataSpec) -> Iterator[Note]:
    """Ask of each doubtful code, such as 'chol=0', whether it stands for a missing value."""
    for entry in entries:
        name, _, code = entry.rpartition("=")
        text = (
            f"{name!r} has the value {code}, far from all its others. If that stands for a missing "
            f"value, {_adding(entry, 'missing', spec.missing, len(entries))}."
        )
        # A zero that stands apart is often meant, as an income of none is.
        yield Note(f"Column {text}") if code == "0" else warning(f"column {text}")


def _adding(item: str, key: str, given: str, among: int) -> str:
    """Advise one more item for a key that is given once, as a list."""
    advice = f"set {as_typed(key, f'{given},{item}' if given else item)}"
    return advice if among == 1 else f"{advice} (join several with commas)"


def is_identifier(column: Column, cells: Array) -> bool:
    """Whether nearly every row has a value of its own, which is a text or looks like a count."""
    values = cells[:: -(-len(cells) // _SAMPLE)]
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_ROWS or len(np.unique(values)) < 0.95 * len(values):
        return False
    named = re.search(r"(^|[_.])(index|nr|no|unnamed)(_|$)|id$|(^|_)id_", column.name)
    counts = named or (np.diff(values) > 0).all() or np.ptp(values) < 2 * len(cells)
    return column.kind == "category" or (counts and not (values % 1).any())


def _gives_away(column: Column, values: Array, labels: Array) -> bool:
    """Whether a column tells the label of nearly all rows, counting the rows with a gap."""
    known = ~np.isnan(values)
    all_labels, values, labels = labels, values[known], labels[known]
    if values.min() == values.max() or labels.min() == labels.max():
        return False
    if labels.dtype.kind == "f":
        is_proportional = abs(np.corrcoef(values, labels)[0, 1]) > 0.999
        return column.kind == "number" and is_proportional and known.mean() > 0.9
    distinct, groups = np.unique(values, return_inverse=True)
    counts = np.zeros((len(distinct), labels.max() + 1), np.int64)
    np.add.at(counts, (groups, labels), 1)
    totals = counts.sum(axis=0)
    if _guessed_wrongly(labels) < FEWEST_PEOPLE:  # which may be chance, and would tell of those few
        return False
    if 10 * len(distinct) <= len(values):  # look the label up by the value
        right = counts.max(axis=1).sum()
    elif column.kind == "number":  # or tell it by one threshold
        below = counts.cumsum(axis=0)
        right = (below.max(axis=1) + (totals - below).max(axis=1)).max()
    else:
        return False
    wrong = len(values) - right + _guessed_wrongly(all_labels[~known])
    return wrong <= 0.02 * _guessed_wrongly(all_labels)


def _guessed_wrongly(labels: Array) -> int:
    return len(labels) - np.bincount(labels).max(initial=0)
