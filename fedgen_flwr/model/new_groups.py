"""The groups among the rows that a model of `group-column` is evaluated on."""

import numpy as np
import pandas as pd
import pyarrow as pa

from clients.data.read.cells import as_words, blank
from clients.data.read.grouping import group_names
from clients.data.read.new_rows import NewRows
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.labels import fold
from fedgen_flwr.model.trained_rows import trained_groups
from fedgen_flwr.results.cards import ModelCard


def groups_of(rows: NewRows, card: ModelCard) -> pd.DataFrame:
    """Return each row's 'client' and 'group'. The client is '' if the file names none."""
    others = (
        {} if rows.others is None else {fold(n): rows.others[n] for n in rows.others.column_names}
    )
    if (column := fold(card.data.group_column)) not in others:
        raise InputError(
            f"The file has no column {card.data.group_column!r}, by which this model's risk is "
            "averaged. Add it; if each row is a case of its own, give each a new name there."
        )
    codes, names = group_names(blank(others[column].cast(pa.string())))
    if (codes < 0).any():
        row = rows.numbers[np.argmax(codes < 0)]
        raise InputError(f"Row {row} has no {column!r}. Fill it in, or remove the row.")
    table = pd.DataFrame({"client": "", "group": np.array(names)[codes]})
    if (clients := others.get(fold(card.data.client_column))) is not None:
        codes, names = as_words(clients)
        table["client"] = np.array([*names, ""])[codes]
    return table


def in_trained_groups(rows: NewRows, card: ModelCard) -> Array | None:
    """Mark the rows of groups that trained. A row that names no client may be any client's."""
    if (trained := trained_groups(card)) is None:
        return None
    trained |= {("", name) for _, name in trained}
    return np.array([pair in trained for pair in groups_of(rows, card).itertuples(index=False)])


def in_order_of_groups(groups: pd.DataFrame) -> tuple[Array, Array]:
    """Return an order of the rows that goes from group to group, and the groups' sizes."""
    codes = groups.groupby(["client", "group"]).ngroup().to_numpy()
    return np.argsort(codes, kind="stable"), np.bincount(codes)
