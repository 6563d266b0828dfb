"""Recognising the rows that a model was trained on.

A model stores how its rows were dealt and nothing of the rows, so this needs the study's data.
"""

from collections import Counter

import numpy as np
import pandas as pd
from scipy import special

from clients.data.dataset import Dataset, Labels
from clients.data.images import kept_rows
from clients.data.read import sources
from clients.data.read.cells import as_words, blank, group_names
from clients.data.read.new_rows import NewRows
from clients.data.split.dealing import known_rows
from clients.data.split.pool import Pool
from clients.protocol.arrays import Array
from clients.protocol.data import SYNTHETIC
from clients.protocol.errors import InputError
from clients.protocol.labels import fold
from fedgen_flwr.results import migrate
from fedgen_flwr.results.cards import ModelCard

_CHANCE = 0.001


def trained_rows_among(rows: NewRows, card: ModelCard) -> Array | None:
    """Mark the rows that the model was trained on; None if the study's data are not here."""
    if card.data.dataset == SYNTHETIC:
        return np.zeros(len(rows.x), bool)
    try:
        if isinstance(source := sources.locate(card.data), str) and source != "digits":
            return None  # it would have to be downloaded
        dataset = sources.load(card.data)
    except InputError:
        return None
    known = known_rows(dataset, migrate.recognising(card, card.data).trained_on)
    if known is None:
        return None
    if dataset.groups:
        return _in_trained_groups(groups_of(rows, card), dataset.groups, dataset.owners, known)
    return _equal_to_trained(rows, card, dataset, known)


def _equal_to_trained(rows: NewRows, card: ModelCard, dataset: Dataset, known: Array) -> Array:
    """Mark the `rows` that equal one of the study's rows that are marked in `known`.

    Where rows take few values, new ones equal old ones by chance. So none is marked unless they
    do so clearly more often than the study's own rows equal each other. In a table, the label
    must be equal too.
    """
    old = Pool(dataset, card.data.classes, partial=True).rows(card.schema)
    own, x = old.x, rows.x
    if card.schema.columns:
        own, x = np.column_stack([own, old.y]), np.column_stack([x, np.asarray(rows.y)])
    trained = Counter(_content(row) for row in kept_rows(own, known))
    in_use = zip(kept_rows(own, old.in_use), known[old.in_use], strict=True)
    repeats = [trained[_content(row)] > is_itself for row, is_itself in in_use]
    found = np.array([_content(row) in trained for row in x])
    # Copies among the study's own rows were no chance, and say nothing of it.
    has_copies = dataset.repeats.copies and not card.data.leaves_out_copies
    by_chance = special.bdtrc(found.sum() - 1, len(x), 0 if has_copies else np.mean(repeats))
    return found & (by_chance < _CHANCE)


def _content(row: Array) -> int:
    return hash(np.nan_to_num(row.astype(np.float32), nan=np.inf).tobytes())


def groups_of(rows: NewRows, card: ModelCard) -> pd.DataFrame:
    """Return each row's 'client' and 'group'. The client is '' if the file names none."""
    others = rows.others_by_name()
    if (column := fold(card.data.group_column)) not in others:
        raise InputError(
            f"The file has no column {card.data.group_column!r}, by which this model's risk is "
            "averaged. Add it; if each row is a case of its own, give each a new name there."
        )
    codes, names = group_names(blank(others[column].cast("string")))
    if (codes < 0).any():
        row = rows.numbers[np.argmax(codes < 0)]
        raise InputError(f"Row {row} has no {column!r}. Fill it in, or remove the row.")
    table = pd.DataFrame({"client": "", "group": np.array(names)[codes]})
    if (clients := others.get(fold(card.data.client_column))) is not None:
        codes, names = as_words(clients)
        table["client"] = np.array([*names, ""])[codes]
    return table


def _in_trained_groups(
    new: pd.DataFrame, groups: Labels, owners: Labels | None, known: Array
) -> Array:
    """Mark the `new` rows whose groups trained. A row that names no client may be any client's."""
    names = np.array(groups.names)[groups.codes[known]]
    trained = {("", name) for name in names}
    if owners:
        trained.update(zip(np.array(owners.names)[owners.codes[known]], names, strict=True))
    return np.array([pair in trained for pair in new.itertuples(index=False)])


def in_order_of_groups(groups: pd.DataFrame) -> tuple[Array, Array]:
    """Return an order of the rows that goes from group to group, and the groups' sizes."""
    codes = groups.groupby(["client", "group"]).ngroup().to_numpy()
    return np.argsort(codes, kind="stable"), np.bincount(codes)
