"""From sheets of cells to a data set: which column is what, and what the user must be told."""

from collections.abc import Iterator, Sequence

import numpy as np

from clients.data import cells, limits
from clients.data.dataset import Dataset, Labels
from clients.data.sheets import Sheet, find_column, find_label
from clients.data.suspects import suspect_columns
from clients.data.table import Table
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.specs import REGRESSION, Array, Column, DataSpec, split_names

_FINEST_DETAIL = 1e-4
"""Single precision serves while it rounds a column by less than this share of its deviation."""


def to_dataset(sheets: Sequence[Sheet], spec: DataSpec, test_sheets: int = 0) -> Dataset:
    """Interpret sheets, of which the last `test_sheets` are the test split."""
    table = Table(sheets, spec)
    names = list(table.columns)
    label = find_label(names, spec.label_column)
    client = find_column("client-column", spec.client_column, names) if spec.client_column else ""
    time = find_column("time-column", spec.time_column, names) if spec.time_column else ""
    dropped = [find_column("drop-columns", name, names) for name in split_names(spec.drop_columns)]
    forced = [
        find_column("categorical-columns", n, names) for n in split_names(spec.categorical_columns)
    ]
    if label in (client, time, *dropped):
        raise InputError(
            f"label-column={label!r} is also the client or time column, or dropped. Change one."
        )
    # By name, so that the order of a file's columns does not change the random features.
    inputs = sorted(set(names) - {label, client, time, *dropped})
    if not inputs:
        raise InputError(f"{sheets[0].name} has no input column beside {listing(names)}. Add one.")

    numeric = [name for name in inputs if name not in forced]
    quantities = [*numeric, label] if spec.classes == REGRESSION else numeric
    quantities = [*quantities, time] if time else quantities
    table.blank_missing()
    if spec.rules > 1:
        table.find_quantities(quantities)
    mark = table.settle_numbers(quantities)
    table.keep(cells.present(table.columns[label]), "rows without a label were left out")
    if time:
        table.reorder(_order_in_time(table, time, mark, len(sheets) - test_sheets))
    x, columns = _inputs(table, inputs, forced, mark, exact=spec.rules > 1)

    y = table.numbers(label, mark) if spec.classes == REGRESSION else table.labels(label)
    assert y is not None
    if isinstance(y, Labels) and len(y.names) > limits.MOST_CATEGORIES:
        raise InputError(
            f"label-column={label!r} has {len(y.names):,} values, and the limit is "
            f"{limits.MOST_CATEGORIES:,} classes. To predict a number, set model=linear."
        )
    owners = table.labels(client) if client else None
    if sheets[0].owner:
        owners = Labels.of(np.array([sheet.owner for sheet in sheets])[table.sheet_numbers()])
    notes = (
        Note(_account(sheets, x, columns, label, dropped, mark)),
        *_names_read(y, owners, table),
        *table.notes,
        *suspect_columns(x, columns, y),
    )
    test_rows = int((table.sheet_numbers() >= len(sheets) - test_sheets).sum())
    return Dataset(x, y, owners, tuple(columns), test_rows=test_rows, notes=notes)


def _order_in_time(table: Table, name: str, mark: str, training_sheets: int) -> Array:
    """Return the rows from the earliest to the latest, and the test split still last."""
    times = table.numbers(name, mark, or_words=True)
    if times is None or np.isnan(times).any():
        where = table.locate(0 if times is None else int(np.isnan(times).argmax()))
        raise InputError(
            f"{where}: time-column={name!r} needs a number or a date such as 2021-03-14 in every "
            "row. Correct it."
        )
    # Rows of one time may be sorted by their label, which would pass for a drift.
    ties = np.random.default_rng(0).random(len(times))
    return np.lexsort((ties, times, table.sheet_numbers() >= training_sheets))


def _inputs(
    table: Table, names: list[str], categorical: list[str], mark: str, *, exact: bool
) -> tuple[Array, list[Column]]:
    """Return the inputs [rows, columns]: if `exact`, in float64 where float32 would blur one."""
    x: Array = np.empty((len(table.rows), len(names)), np.float32)
    columns = []
    for index, name in enumerate(names):
        values = None if name in categorical else table.numbers(name, mark, or_words=True)
        if values is None:
            values, column = table.categories(name)
        elif len(known := values[~np.isnan(values)]):
            column = Column(name, "number", unit=table.units.get(name, ""))
            rounding = np.abs(known - known.astype(np.float32)).max()
            if exact and np.ptp(known) and rounding > _FINEST_DETAIL * known.std():
                x = x.astype(np.float64, copy=False)
        else:
            column = Column(name, "empty")
        x[:, index] = values
        columns.append(column)
    if (width := sum(column.width for column in columns)) > limits.MOST_COLUMNS:
        raise InputError(
            f"The columns and their categories make {width:,} inputs, and the limit is "
            f"{limits.MOST_COLUMNS:,}. Leave some out with drop-columns."
        )
    limits.check_shape("With an input for each category, the table", len(x), width)
    return x, columns


def _names_read(y: Labels | Array, owners: Labels | None, table: Table) -> Iterator[Note]:
    """Name the classes and the clients, and point at one that has a single row, as a total has."""
    if not isinstance(y, Labels) and len(np.unique(y)) == 2:
        yield warning(
            "the label has two values, and is predicted as a number. For error rates of "
            "a linear classifier, set model=svm features=0."
        )
    for plural, kind, labels in (("Classes", "class", y), ("Clients", "client", owners)):
        if isinstance(labels, Labels):
            yield Note(f"{plural}: {listing(labels.names)}.")
            counts = np.bincount(labels.codes)
            if counts.min() == 1 and np.median(counts) > 1:
                row = int((labels.codes == counts.argmin()).argmax())
                yield warning(
                    f"the {kind} {labels.names[counts.argmin()]!r} has only one row "
                    f"({table.locate(row)}). Correct or remove it if it is a typo or a total."
                )


def _account(
    sheets: Sequence[Sheet],
    x: Array,
    columns: list[Column],
    label: str,
    dropped: list[str],
    mark: str,
) -> str:
    """Say what was read, in full, so that nothing is dropped or retyped silently."""
    form = dict.fromkeys(part for sheet in sheets for part in sheet.form)
    manner = listing([*form, *(["decimal commas"] if mark == "," else [])])
    gaps = np.isnan(x).sum(axis=0)
    parts = {
        "Numbers": [
            f"{c.name} ({c.unit})" if c.unit else c.name for c in columns if c.kind == "number"
        ],
        "Categories": [f"{c.name} ({c.width})" for c in columns if c.kind == "category"],
        "Missing values": [f"{c.name} {n:,}" for c, n in zip(columns, gaps, strict=True) if n],
        "Dropped": dropped,
    }
    return " ".join(
        [
            f"Read {len(x):,} rows from {listing(dict.fromkeys(s.name for s in sheets), 4)}"
            + (f" ({manner})." if manner else "."),
            f"Label: {label}.",
            *(f"{title}: {listing(items, 20)}." for title, items in parts.items() if items),
        ]
    )
