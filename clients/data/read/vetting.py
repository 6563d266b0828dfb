"""Which of a table's columns and categories become inputs, and which gaps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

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


def vetting_notes(dataset: Dataset) -> Iterator[Note]:
    """Say how the inputs differ from the columns that were read."""
    columns = dataset.vetted
    if unused := [column.name for column in columns if not column.width]:
        yield Note(
            "These columns are no inputs, because they are identifiers or none of their texts has "
            f"{FEWEST_ROWS} rows: {listing(unused, 20)}."
        )
    rare = [
        f"{count:,} of {column.name}"
        for whole, column in zip(dataset.columns, columns, strict=False)
        if column.width and (count := whole.value_width - column.value_width)
    ]
    if rare:
        yield Note(
            f"Categories with fewer than {FEWEST_ROWS} rows are no inputs: {listing(rare, 20)}."
        )
    if marked := [column.name for column in columns if column.marks_gaps]:
        yield Note(f"Whether the value is missing is an input too, for {listing(marked, 20)}.")
