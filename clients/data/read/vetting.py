"""Which of a table's columns and categories become inputs, and which gaps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clients.data.cell_rule import common_cells, count
from clients.data.dataset import Dataset
from clients.data.read import limits
from clients.protocol.errors import Note, listing
from clients.protocol.specs import Array, Column

FEWEST_ROWS = 5
"""A rarer category may name a person, and a model stores its categories. So it is no input."""


def vetted(dataset: Dataset) -> Dataset:
    """Return a table with its `vetted` columns."""
    columns = tuple(
        _vet(column, values, is_identifier=column.name == dataset.repeats.identifier)
        for column, values in zip(dataset.columns, dataset.x.T, strict=True)
    )
    return replace(dataset, vetted=columns)


def under_cell_rule(dataset: Dataset, least: int) -> Dataset:
    """Vet a table as its clients would, each by itself, under a policy's `min-count`."""
    x, columns, kept = dataset.x.copy(), [], []
    owners = dataset.owners.codes if dataset.owners else np.zeros(len(x), int)
    clients = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
    for column, values in zip(dataset.columns, x.T, strict=True):
        listed, marks_gaps = set[str](), False
        for rows in clients:
            is_known = ~np.isnan(values[rows])
            known = rows[is_known]
            if count(dataset.people, known) < least:  # even their unit would come from too few
                values[rows] = np.nan
                known, is_known = rows[:0], np.zeros_like(is_known)
            marks_gaps |= count(dataset.people, rows[~is_known]) >= least
            if column.kind == "category" and column.name != dataset.repeats.identifier:
                codes = values[known].astype(int)
                common = common_cells(codes, dataset.people, known, least, len(rows))
                listed |= {column.categories[code] for code in common}
        column = Column(column.name, "empty") if np.isnan(values).all() else column
        columns.append(column)
        categories = tuple(name for name in column.categories if name in listed)
        marks_gaps &= column.kind != "category" or bool(categories)
        kept.append(replace(column, categories=categories, marks_gaps=marks_gaps))
    return replace(dataset, x=x, columns=tuple(columns), vetted=tuple(kept))


def unvetted(dataset: Dataset) -> Dataset:
    """Return a table for a model that was made for its columns as they are."""
    if dataset.vetted in ((), dataset.columns):
        return dataset
    limits.check_inputs(len(dataset.x), dataset.columns)
    note = Note(
        "A model has a fixed number of inputs, so every category is one, however rare, and whether "
        "a value is missing is none."
    )
    return replace(dataset, vetted=(), notes=(*dataset.notes, note))


def _vet(column: Column, values: Array, *, is_identifier: bool) -> Column:
    missing = np.isnan(values)
    if column.kind == "category":
        rows = np.bincount(values[~missing].astype(int), minlength=len(column.categories))
        common = np.flatnonzero(rows >= FEWEST_ROWS)
        if is_identifier or not len(common):
            return replace(column, categories=())
        column = replace(column, categories=tuple(column.categories[at] for at in common))
    return replace(column, marks_gaps=bool(missing.sum() >= FEWEST_ROWS))


def vetting_notes(dataset: Dataset, min_count: int, *, fills_gaps: bool) -> Iterator[Note]:
    """Say how the inputs differ from the columns that were read."""
    columns, least = dataset.vetted, min_count or FEWEST_ROWS
    unused = [column.name for column in columns if not column.width]
    rare = [
        f"{number:,} of {column.name}"
        for whole, column in zip(dataset.columns, columns, strict=False)
        if column.width and (number := whole.value_width - column.value_width)
    ]
    many = ", have too many texts to list," if min_count else ""
    rows = "rows" if dataset.people is None or not min_count else "people"
    lists = {
        f"These columns are no inputs, because they are identifiers{many} or none of their texts "
        f"has {least} {rows}:": unused,
        f"Categories with fewer than {least} {rows} are no inputs:": rare,
        "Whether the value is missing is an input too, for": [
            column.name for column in columns if column.marks_gaps and fills_gaps
        ],
    }
    for words, names in lists.items():
        if names:
            yield Note(f"{words} {listing(names, 20)}.", quotes_no_cell=True)
