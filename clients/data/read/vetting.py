"""Which of a table's columns and categories become inputs, and which gaps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clients.data.cell_rule import cell_sizes, count, has_too_many_texts
from clients.data.dataset import Dataset
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import Column
from clients.protocol.errors import InputError, Note, listing


def vetted(dataset: Dataset, min_count: int) -> Dataset:
    """Return a table with its `vetted` columns. A rare category may name a person.

    Under `min-count`, each client lists its own categories and gaps, as a site would.
    """
    clients, least = [np.arange(len(dataset.x))], max(min_count, FEWEST_PEOPLE)
    if min_count:
        owners = dataset.owner_codes
        clients = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
    columns = []
    for column, values in zip(dataset.columns, dataset.x.T, strict=True):
        listed, has_values, has_gaps = set[int](), not min_count, False
        for rows in clients:
            is_known = ~np.isnan(values[rows])
            known = rows[is_known]
            has_values |= count(dataset.people, known) >= least  # or a few would tell its unit
            has_gaps |= count(dataset.people, rows[~is_known]) >= least
            if column.kind == "category" and column.name != dataset.repeats.identifier:
                sizes = cell_sizes(values[known].astype(int), dataset.people, known)
                if not (min_count and has_too_many_texts(sizes, len(rows))):
                    listed.update(np.flatnonzero(sizes >= least))
        if not has_values:
            columns.append(Column(column.name, "empty", marks_gaps=has_gaps))
            continue
        categories = tuple(column.categories[code] for code in sorted(listed))
        has_gaps &= column.kind != "category" or bool(categories)
        columns.append(replace(column, categories=categories, marks_gaps=has_gaps))
    return replace(dataset, vetted=tuple(columns))


def unvetted(dataset: Dataset) -> Dataset:
    """Return a table for a model that was made for its columns as they are."""
    if dataset.vetted in ((), dataset.columns):
        return dataset
    for whole, column in zip(dataset.columns, dataset.vetted, strict=True):
        if whole.categories != column.categories:
            raise InputError(
                f"The model has a fixed number of inputs, so each category of {whole.name!r} would "
                f"be one, and be named in the results. Some have fewer than {FEWEST_PEOPLE} "
                "people. Leave the column out with drop-columns, or list them in a dictionary."
            )
    note = Note("A model has a fixed number of inputs, so whether a value is missing is none.")
    return replace(dataset, vetted=()).noting(note)


def vetting_notes(dataset: Dataset, min_count: int, *, fills_gaps: bool) -> Iterator[Note]:
    """Say how the inputs differ from the columns that were read."""
    columns, least = dataset.vetted, max(min_count, FEWEST_PEOPLE)
    units = "rows" if dataset.people is None else "people"
    if unused := [column.name for column in columns if not column.width]:
        many = ", have too many texts to list," if min_count else ""
        yield Note(
            f"These columns are no inputs, because they are identifiers{many} or none of their "
            f"texts has {least} {units}: {listing(unused, 20)}.",
            quotes_no_cell=True,
        )
    rare = [
        f"{number:,} of {column.name}"
        for whole, column in zip(dataset.columns, columns, strict=False)
        if column.categories and (number := whole.value_width - column.value_width)
    ]
    if rare:  # such a count may be one person, so it stays at a site
        yield Note(
            f"Categories with fewer than {least} {units} are no inputs: {listing(rare, 20)}."
        )
    if gaps := [column.name for column in columns if column.marks_gaps and fills_gaps]:
        text = f"Whether the value is missing is an input too, for {listing(gaps, 20)}."
        yield Note(text, quotes_no_cell=True)
