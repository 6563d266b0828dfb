"""The cell rule: a name is listed, or a cell summed, only if `least` people share it.

An exact sum gives a small cell away row by row: a rare category through its row of the Hessian,
and a single missing value as the intercept less all the rest. `people` [rows] says whose each row
of a data set is; without it, every row counts as one person.
"""

import numpy as np

from clients.data.dataset import Dataset, Labels
from clients.protocol.errors import InputError
from clients.protocol.specs import Array, Column

_USUAL_TEXTS, _MOST_TEXTS, _ROWS_PER_FURTHER_TEXT = 10, 40, 25


def count(people: Array | None, rows: Array) -> int:
    """Return how many people these rows are about."""
    return len(rows if people is None else np.unique(people[rows]))


def cell_sizes(cells: Array, people: Array | None, rows: Array) -> Array:
    """Return how many people are in each cell. `cells` has the cell of each of the `rows`."""
    if people is not None:
        cells = np.unique(np.column_stack([cells, people[rows]]), axis=0)[:, 0]
    return np.bincount(cells)


def common_cells(cells: Array, people: Array | None, rows: Array, least: int, of: int) -> Array:
    """Return the cells whose names may be listed, in a column `of` so many rows.

    A column with many texts for its rows has none: they may be names, of patients with many visits.
    """
    sizes = cell_sizes(cells, people, rows)
    most = min(max(_USUAL_TEXTS, of / _ROWS_PER_FURTHER_TEXT), _MOST_TEXTS, max(of / 3, 2))
    is_listed = np.count_nonzero(sizes) <= most
    return np.flatnonzero((sizes >= least) & is_listed)


def rare_classes(dataset: Dataset, least: int) -> tuple[str, ...]:
    """Return the labels whose names may not be listed. Images can have any number of others."""
    if not (least and isinstance(dataset.y, Labels)):
        return ()
    codes, rows = dataset.y.codes, np.arange(len(dataset.x))
    if dataset.columns:
        common = common_cells(codes, dataset.people, rows, least, len(rows))
    else:
        common = np.flatnonzero(np.bincount(codes) >= least)
    return tuple(name for code, name in enumerate(dataset.y.names) if code not in common)


def merged(
    x: Array, columns: tuple[Column, ...], people: Array | None, rows: Array, least: int
) -> Array:
    """Return `x[rows]`, in the inputs that `columns` become, with no cell below `least`."""
    x, start = x[rows].astype(np.result_type(x, np.float32)), 0
    if x.ndim > 2:  # images are only ever summed by channel
        return x
    for column in columns or [Column("")] * x.shape[1]:
        own = x[:, start : start + column.value_width]
        if column.kind == "category":
            _merge_categories(own, people, rows, least)
        else:
            _merge_numbers(own[:, 0], people, rows, least)
        if column.marks_gaps:
            x[:, start + column.value_width] = np.isnan(own[:, 0])
        start += column.width
    return x


def refuse_small_cells(
    x: Array, columns: tuple[Column, ...], people: Array | None, rows: Array, least: int
) -> None:
    """Refuse a column that has a cell below `least` among those of the `rows` that are complete."""
    if not len(complete := rows[~np.isnan(x[rows]).any(axis=1)]):
        return
    is_changed = (merged(x, columns, people, complete, least) != x[complete]).any(axis=0)
    if is_changed.any():
        name = np.repeat([c.name for c in columns], [c.width for c in columns])[is_changed.argmax()]
        raise InputError(
            f"Some value of column {str(name)!r} is shared by fewer than min-count={least} of a "
            "client's complete rows, and sums would give those rows away. Join its rare values at "
            "every site, or if it is no confounder, leave it out with drop-columns."
        )


def _merge_categories(inputs: Array, people: Array | None, rows: Array, least: int) -> None:
    """Move small cells into the commonest. Missing and unlisted values are two more cells."""
    unlisted, missing = inputs.shape[1], inputs.shape[1] + 1
    cells = np.where(inputs.any(axis=1), inputs.argmax(axis=1), unlisted)
    cells[np.isnan(inputs[:, 0])] = missing
    sizes = cell_sizes(cells, people, rows)
    inputs[sizes[cells] < least] = inputs[np.argmax(cells == sizes.argmax())]


def _merge_numbers(values: Array, people: Array | None, rows: Array, least: int) -> None:
    """Make a column constant if few differ from its commonest value, and fill in a few gaps."""
    known = ~np.isnan(values)
    if not known.any():
        return
    distinct, cells = np.unique(values[known], return_inverse=True)
    sizes = cell_sizes(cells, people, rows[known])
    ties = distinct[sizes == sizes.max()]
    commonest = ties[len(ties) // 2]
    if count(people, rows[known & (values != commonest)]) < least:
        if sizes.max() < least:  # the constant itself would be one person's value
            values[:] = np.nan
            return
        values[known] = commonest
    if count(people, rows[~known]) < least:
        values[~known] = commonest


def has_small_class(labels: Array, people: Array | None, rows: Array, least: int) -> bool:
    """Whether sums by label would single out a few people. `labels` are those of the `rows`."""
    if labels.dtype.kind == "f":
        values = labels.copy()
        _merge_numbers(values, people, rows, least)
        return not np.array_equal(values, labels)
    sizes = cell_sizes(labels, people, rows)
    return bool(((sizes > 0) & (sizes < least)).any())
