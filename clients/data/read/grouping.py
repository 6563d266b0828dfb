"""Giving a table's rows their groups, under the key `group-column`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.dataset import Dataset, Labels
from clients.data.read.cells import Cells, as_words
from clients.protocol.arrays import Array
from clients.protocol.data import Repeats
from clients.protocol.errors import Note, warning


def with_groups(dataset: Dataset, cells: Cells, column: str) -> Dataset:
    """Give a table its groups. Clients may each have their own numbers, so they share no group."""
    codes, names = group_names(cells)
    owners = dataset.owners.codes if dataset.owners else np.zeros(len(codes), int)
    groups, pairs = pd.factorize(codes * (owners.max() + 1) + owners)
    name_of = pairs // (owners.max() + 1)
    shared = int((np.bincount(name_of) > 1).sum())
    text = (
        f"The rows belong to {len(pairs):,} values of {column!r}. Each one's rows stay together, "
        "and sizes such as n and train_rows count those groups."
    )
    notes = [Note(text, quotes_no_cell=True)]
    if shared:
        notes.append(
            warning(
                f"{shared:,} values of {column!r} occur at more than one client, and count as "
                "different groups. That is right if each client has its own numbers. Otherwise the "
                "risks may be too low: keep each group at one client."
            )
        )
    return replace(
        dataset,
        groups=Labels(groups, tuple(names[at] for at in name_of)),
        people=groups,
        notes=(*dataset.notes, *notes),
        repeats=Repeats(shared_groups=shared),
    )


def group_names(cells: Cells) -> tuple[Array, list[str]]:
    """Return each cell's position among a column's names, which ignore letter case; -1 if empty."""
    is_text = pa.types.is_string(cells.type)
    codes, names = as_words(pc.utf8_lower(cells) if is_text else cells)
    return codes.astype(np.int64), list(names)


def people(identifiers: Cells, owners: Array) -> Array:
    """Number the people that a column names at each client. A row without a name is one person."""
    codes = pd.factorize(identifiers.to_pandas())[0]
    codes = np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)
    return np.asarray(codes * (owners.max() + 1) + owners)
