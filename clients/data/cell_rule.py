"""Counting people for the cell rule, which is in `clients/protocol/cells.py`.

`people` [rows] says whose each row of a data set is. Without it, every row counts as one person.
"""

from hashlib import sha256

import numpy as np

from clients.data.dataset import Dataset, Labels
from clients.protocol.arrays import Array
from clients.protocol.cells import CUTS, Counts, columns_of
from clients.protocol.data import Scaling, Schema

_USUAL_TEXTS, _MOST_TEXTS, _ROWS_PER_FURTHER_TEXT = 10, 40, 25


def count(people: Array | None, rows: Array) -> int:
    """Return how many people these rows are about."""
    return len(rows if people is None else np.unique(people[rows]))


def cell_sizes(cells: Array, people: Array | None, rows: Array) -> Array:
    """Return how many people are in each cell. `cells` has the cell of each of the `rows`."""
    if people is not None:
        cells = np.unique(np.column_stack([cells, people[rows]]), axis=0)[:, 0]
    return np.bincount(cells)


def has_too_many_texts(sizes: Array, rows: int) -> bool:
    """Whether a column's texts, with so many people each, may be names of patients with visits."""
    most = min(max(_USUAL_TEXTS, rows / _ROWS_PER_FURTHER_TEXT), _MOST_TEXTS, max(rows / 3, 2))
    return bool(np.count_nonzero(sizes) > most)


def rare_classes(dataset: Dataset, least: int) -> tuple[str, ...]:
    """Return the labels that fewer than `least` people have."""
    if not isinstance(dataset.y, Labels):
        return ()
    sizes = cell_sizes(dataset.y.codes, dataset.people, np.arange(len(dataset.x)))
    return tuple(name for name, size in zip(dataset.y.names, sizes, strict=False) if size < least)


def unlisted_classes(dataset: Dataset, least: int) -> tuple[str, ...]:
    """Return the labels whose names may not leave a site. Images can have any number of others."""
    if not isinstance(dataset.y, Labels):
        return ()
    if dataset.columns and has_too_many_texts(np.bincount(dataset.y.codes), len(dataset.x)):
        return dataset.y.names
    return rare_classes(dataset, least)


def count_values(x: Array, whose: Array | None) -> Array:
    """Return the fields of `Counts` for values [rows, inputs]. `whose` has each row's person."""
    if not len(x):
        return np.zeros((len(Counts._fields), x.shape[1]))
    firsts = np.arange(len(x))
    if whose is not None:
        order = np.argsort(whose, kind="stable")
        x, firsts = x[order], np.unique(whose[order], return_index=True)[1]
    is_known = ~np.isnan(x)
    is_non_zero = is_known & (x != 0)
    # If only a few differ from the commonest value, that value is the median.
    middle = (is_known[firsts].sum(axis=0) - 1).clip(0) // 2
    usual = np.sort(x[firsts], axis=0)[middle, np.arange(x.shape[1])]
    kinds = (is_known, ~is_known, is_non_zero, is_known & (x != usual))
    people = [np.logical_or.reduceat(marks, firsts).sum(axis=0) for marks in kinds]
    return np.array([*people, is_non_zero[firsts].sum(axis=0)], float)


def count_cells(x: Array, y: Array, whose: Array | None, schema: Schema) -> Array:
    """Return the counts that `inputs_to_leave_out` reads, of raw inputs and their labels."""
    labels = y[:, None] == np.arange(len(schema.classes)) if schema.classes else y[:, None]
    return count_values(np.column_stack([_entries(x, schema), labels]), whose)


def spread(x: Array, schema: Schema, scaling: Scaling) -> Array:
    """Return the rows of a `Spread` for one site's raw inputs."""
    entries = _entries(x, schema)
    for start, stop in schema.category_inputs:  # a gap is summed as having no category
        entries[:, start:stop] = np.nan_to_num(entries[:, start:stop])
    varies = np.fmin.reduce(entries, initial=np.inf) < np.fmax.reduce(entries, initial=-np.inf)
    centres = np.full(entries.shape[1], np.nan)
    if schema.columns:
        centres[schema.number_inputs] = np.take(scaling.mean, schema.number_inputs)
    above = [row for share in CUTS for row in _how_common(entries - share * centres)]
    return np.array([varies, *_how_common(np.abs(entries)), *above], float)


def _how_common(values: Array) -> list[Array]:
    """Mark the columns where hardly any, some, and nearly all of the known values are positive."""
    known = (~np.isnan(values)).sum(axis=0)
    share = (values > 0).sum(axis=0) / np.where(known, known, np.nan)
    return [share <= 0.1, (share > 0.1) & (share < 0.9), share >= 0.9]


def _entries(x: Array, schema: Schema) -> Array:
    x = x.reshape(len(x), np.prod(x.shape[1:], dtype=int)).astype(np.result_type(x, np.float32))
    others, start = [], 0
    for column in columns_of(schema):
        values = x[:, start : start + column.value_width]
        has_none = (values == 0).all(axis=1) & (column.kind == "category")
        others += [has_none, np.isnan(values[:, 0])]
        start += column.width
    return np.column_stack([x, *others])


def blurred(counts: Array, least: int, rows: Array) -> Array:
    """Add a large number to each count that is not small, so that a total says only that."""
    rng = secret_generator(rows)
    # A limit of its own, or the mean of many totals would tell how many clients have added one.
    added = rng.integers(2 ** rng.integers(24, 44), size=counts.shape)
    return np.where(counts < least, counts, counts + added)


def secret_generator(rows: Array) -> np.random.Generator:
    """Return a generator that is seeded by a client's rows: secret, and the same in a retry."""
    seed = int.from_bytes(sha256(np.ascontiguousarray(rows).tobytes()).digest())
    return np.random.default_rng(seed)
