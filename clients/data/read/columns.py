"""From sheets of cells to a data set: which column is what, and what the user must be told."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from clients.data.cell_rule import count
from clients.data.dataset import Dataset, Labels
from clients.data.read import limits
from clients.data.read.cells import MISSING, as_numbers, group_names
from clients.data.read.column_warnings import ask_about_codes, suspect_columns
from clients.data.read.copies import counted_once, find_copies
from clients.data.read.declared import check_declared, read_declared, with_declared_classes
from clients.data.read.identifiers import (
    is_named_like_an_identifier,
    names_a_person,
    people,
    repeated_identifiers,
    with_groups,
)
from clients.data.read.label_faults import label_fault
from clients.data.read.missing_codes import FoundCodes
from clients.data.read.sheets import (
    Sheet,
    find_column,
    find_columns,
    find_label,
)
from clients.data.read.table import Table
from clients.data.read.vetting import vetted
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, UNLISTED, Column, DataSpec
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.labels import BLANK

_FINEST_DETAIL = 1e-4
"""Single precision serves while it rounds a column by less than this share of its deviation."""
_ROW_NAMES = {"unnamed_1", "unnamed:_0", "rownames"}
"""What the first column is called where R or pandas has saved its rows' names."""
_NO_LABEL = "(no_label)"


class _Roles(NamedTuple):
    """What each column is for. The inputs are sorted, so that a file's order changes nothing."""

    label: str
    client: str
    time: str
    group: str
    dropped: list[str]
    categorical: list[str]
    inputs: list[str]


def to_dataset(
    sheets: list[Sheet], spec: DataSpec, test_rows: int = 0, clients: Sequence[str] = ()
) -> Dataset:
    """Interpret sheets, whose last `test_rows` are the test split.

    If each sheet is one client's, `clients` has their names.
    """
    if not spec.has_label:
        sheets = list(map(_with_a_blank_label, sheets))
        allowed = spec.only_columns and (*spec.only_columns, _NO_LABEL)
        spec = replace(spec, label_column=_NO_LABEL, only_columns=allowed)
    table = Table(sheets, spec, test_rows)
    roles, codes = _roles(table, spec), FoundCodes(table.named)
    label = roles.label

    table.blank_missing()
    for name in (*roles.inputs, label):
        codes.look_at_text(name, table.columns[name])
    numeric = [name for name in roles.inputs if name not in roles.categorical]
    if spec.classes == REGRESSION:
        numeric.append(label)
    if roles.time:
        numeric.append(roles.time)
    table.settle_numbers(numeric, spec.dictionary)
    blanks = table.columns[label].null_count
    _keep_usable_rows(table, roles)
    times = _sort_by_time(table, roles.time) if roles.time else None
    x, columns, is_widened = _inputs(table, roles, spec, codes)

    y, fault = table.targets(label), ""
    if not isinstance(y, Labels):
        codes.look_at_numbers(label, y)
    elif len(y.names) > limits.MOST_CATEGORIES:
        raise InputError(
            f"label-column={label!r} has {len(y.names):,} values, and the limit is "
            f"{limits.MOST_CATEGORIES:,} classes. To predict a number, set model=linear, "
            "or classes=none for effects, trees or a network."
        )
    else:
        fault = label_fault(y, label, blanks, table.locate)
        if not spec.dictionary:
            codes.look_at_numbers(label, pd.to_numeric(y.names, errors="coerce").astype(float))
    owners = table.labels(roles.client) if roles.client else None
    if clients:
        owners = Labels.of(np.array(clients)[table.sheet_of()])
    dataset = Dataset(
        x,
        y,
        owners,
        columns,
        test_rows=int(table.is_test.sum()),
        missing_codes=tuple(codes.sure),
        label_fault=fault,
        is_widened=is_widened,
    ).noting(
        _account(table, x, columns, roles),
        *_names_read(y, owners, table),
        *table.notes,
        *ask_about_codes(codes.doubtful, spec),
    )
    if roles.group:
        dataset = with_groups(dataset, table.columns[roles.group], roles.group)
    dataset = _checked(dataset, table, roles, times)
    if (declared := spec.declared_label) and declared.categories:
        dataset = with_declared_classes(dataset, declared)
    return dataset


def _with_a_blank_label(sheet: Sheet) -> Sheet:
    zeros = np.zeros(len(sheet.cells), int)
    return replace(sheet, cells=sheet.cells.append_column(_NO_LABEL, [zeros]))


def _roles(table: Table, spec: DataSpec) -> _Roles:
    names = list(table.columns)
    label = find_label(names, spec.label_column)
    client = spec.client_column and find_column("client-column", spec.client_column, names)
    time = spec.time_column and find_column("time-column", spec.time_column, names)
    group = spec.group_column and find_column("group-column", spec.group_column, names)
    dropped = find_columns("drop-columns", spec.drop_columns, names)
    categorical = find_columns("categorical-columns", spec.categorical_columns, names)
    others = {client, time, group, *dropped}
    if label in others:
        raise InputError(
            f"label-column={label!r} is also the client, time or group column, or dropped. Change "
            "one."
        )
    for value in table.named:
        is_stray_blank = value.text == BLANK and value.column != label
        if not value.is_missing and (is_stray_blank or value.text.lower() in MISSING):
            raise InputError(
                f"missing={str(value)!r}: != keeps a code such as 9999, or with '{BLANK}' the "
                "label's blank cells. Leave it out."
            )
    categorical += [name for sheet in table.sheets for name in sheet.declared_categories]
    for name, cells in table.columns.items():
        # Among patients' numbers, 207a is no slip.
        if is_named_like_an_identifier(name) and as_numbers(cells, ".")[1].any():
            categorical.append(name)
    inputs, first = set(names) - others - {label}, names[0]
    if spec.dictionary:
        categorical = [column.name for column in spec.dictionary if column.categories]
        dropped += sorted(inputs - {column.name for column in spec.dictionary})
    elif "keeps row names" not in spec.quirks and first in inputs & _ROW_NAMES:
        longest_sheet = np.bincount(table.sheet_of()).max()
        if len(table.columns[first].drop_null().unique()) >= longest_sheet:
            dropped.append(first)
    inputs -= set(dropped)
    if not inputs:
        raise InputError(
            f"{table.sheets[0].name} has no input column beside {listing(names)}. Add one."
        )
    return _Roles(label, client, time, group, dropped, categorical, sorted(inputs))


def _keep_usable_rows(table: Table, roles: _Roles) -> None:
    table.keep_rows_with("label", roles.label)
    table.keep_rows_with("client", roles.client)
    table.keep_rows_with("group", roles.group)
    if roles.group and (is_test := table.is_test).any():
        groups = group_names(table.columns[roles.group])[0]
        is_known = is_test & np.isin(groups, groups[~is_test])
        table.keep(~is_known, "test rows were left out, as their groups are in the training split")


def _sort_by_time(table: Table, name: str) -> Array:
    """Order the rows from the earliest to the latest, the test split last. Return their times."""
    table.refuse_faults()
    times = table.numbers(name, or_words=True)
    if times is None or np.isnan(times).any():
        where = table.locate(0 if times is None else int(np.isnan(times).argmax()))
        raise InputError(
            f"{where}: time-column={name!r} needs a number or a date such as 2021-03-14 in every "
            "row. Correct it."
        )
    # Rows of one time may be sorted by their label, which would pass for a drift.
    ties = np.random.default_rng(0).random(len(times))
    order = np.lexsort((ties, times, table.is_test))
    table.take(order)
    return times[order]


def _inputs(
    table: Table, roles: _Roles, spec: DataSpec, codes: FoundCodes
) -> tuple[Array, tuple[Column, ...], bool]:
    """Return the inputs [rows, columns], their columns, and `Dataset.is_widened`.

    The inputs are in float64 where float32 would blur a column. Under `epsilon` they always are,
    or one row could decide how the others are rounded.
    """
    x = np.empty((len(table.rows), len(roles.inputs)), "float64" if spec.is_private else "float32")
    columns, is_widened = [], spec.is_private
    declared = {column.name: column for column in spec.dictionary}
    for index, name in enumerate(roles.inputs):
        with table.noting_fault(name):
            values, column = _read_column(table, name, declared.get(name), roles)
            if column.kind == "number":
                codes.look_at_numbers(name, values)
                if _needs_double_precision(values):
                    is_widened = False
                    if "single precision" not in spec.quirks:
                        x = x.astype("float64", copy=False)
            x[:, index] = values
            columns.append(column)
    table.refuse_faults()
    return x, tuple(columns), is_widened


def _read_column(
    table: Table, name: str, declared: Column | None, roles: _Roles
) -> tuple[Array, Column]:
    if declared:
        values, column = read_declared(table, declared)
        check_declared(table, column, values)
        return values, column
    if name in roles.categorical or (numbers := table.numbers(name, or_words=True)) is None:
        return table.categories(name)
    if np.isnan(numbers).all():
        return numbers, Column(name, "empty")
    return numbers, table.quantities.get(name, Column(name))


def _needs_double_precision(values: Array) -> bool:
    known = values[~np.isnan(values)]
    rounding = abs(known - known.astype(np.float32)).max(initial=0)
    return rounding and np.ptp(known) and rounding > _FINEST_DETAIL * known.std()


def _checked(dataset: Dataset, table: Table, roles: _Roles, times: Array | None) -> Dataset:
    """Look for what would make a result misleading, and settle what the model gets."""
    spec, is_first = table.spec, np.ones(len(dataset.x), bool)
    if dataset.groups:  # whose rows may be equal, so that only whole groups can be copies
        codes = dataset.groups.codes
        is_first = ~pd.Index(codes).duplicated()
        first_times = None if times is None else times[is_first]
        copied_firsts = find_copies(dataset.keeping(is_first), spec, first_times)
        copied = np.isin(codes, codes[is_first][copied_firsts])
    else:
        copied = find_copies(dataset, spec, times)
    if spec.seeks_identifier or not spec.independent_rows:
        dataset = _with_identifier(dataset, table, roles, is_first & ~copied)
    dataset = counted_once(dataset, copied, spec)
    if not spec.dictionary:
        dataset = vetted(dataset, spec.min_count)
    limits.check_inputs(len(dataset.x), dataset.vetted or dataset.columns)
    return dataset.noting(*suspect_columns(dataset, spec))


def _with_identifier(dataset: Dataset, table: Table, roles: _Roles, distinct: Array) -> Dataset:
    """Look for a column whose values repeat among the rows marked in `distinct`."""
    values = {name: x[distinct] for name, x in zip(roles.inputs, dataset.x.T, strict=True)}
    values[roles.label] = dataset.targets[distinct]
    owners, searched = dataset.owner_codes, roles.dropped + roles.inputs
    if table.spec.site:  # a server must not hide an identifier by giving it another role
        searched += filter(None, (roles.client, roles.time))
    columns = {name: table.columns[name] for name in searched if name not in table.quantities}
    columns |= {name: cells.take(table.rows) for name, cells in table.unlisted.items()}
    among = {name: cells.filter(distinct) for name, cells in columns.items()}
    names = repeated_identifiers(among, values, owners[distinct])

    # People are counted by the numbering that makes the fewest of them. A few with several rows
    # are too few to group by, and must still count once.
    numberings, rows = [dataset.people], np.arange(len(owners))
    if names:
        numberings.append(people(columns[names[0]], owners))
    for name in filter(names_a_person, columns):
        numbering = people(columns[name], owners)
        if 2 * count(numbering, rows) > len(rows):
            numberings.append(numbering)
    dataset = replace(dataset, people=min(numberings, key=lambda own: count(own, rows)))
    if not names:
        return dataset
    dataset = replace(dataset, identifier=names[0])
    if table.spec.independent_rows:
        return dataset
    name, rival, *_ = (UNLISTED if name in table.unlisted else name for name in (*names, ""))
    text = (
        f"column {name!r} looks like an identifier that several rows share, such as one patient's "
        "visits. Such rows are not independent. Name it with group-column, or if they are after "
        "all, set independent-rows=true."
    )
    repeats = replace(dataset.repeats, identifier=name, rival=rival)
    return replace(dataset, repeats=repeats).noting(warning(text, quotes_no_cell=True))


def _names_read(y: Labels | Array, owners: Labels | None, table: Table) -> Iterator[Note]:
    """Name the classes and the clients, and point at a client with one row, as a total has."""
    if isinstance(y, Labels):  # some may be rare, and the results name those that are used
        yield Note(f"Classes: {listing(y.names)}.", "progress")
    elif len(np.unique(y)) <= 2:  # a site without events says it too
        yield warning(
            "the label has no more than two values, and is predicted as a number. For error rates "
            "of a linear classifier, set model=logistic.",
            quotes_no_cell=True,
        )
    if owners:
        yield Note(f"Clients: {listing(owners.names)}.")
        counts = np.bincount(owners.codes)
        if counts.min() == 1 and np.median(counts) > 1:
            row = (owners.codes == counts.argmin()).argmax()
            yield warning(
                f"the client {owners.names[counts.argmin()]!r} has only one row "
                f"({table.locate(row)}). Correct or remove it if it is a typo or a total."
            )


def _account(table: Table, x: Array, columns: Sequence[Column], roles: _Roles) -> Note:
    """Say what was read, in full, so that nothing is dropped or retyped silently."""
    text = f"Read {len(x):,} rows from {listing(dict.fromkeys(s.name for s in table.sheets), 4)}"
    form = [part for sheet in table.sheets for part in sheet.form]
    if table.mark == ",":
        form.append("decimal commas")
    if form:
        text += f" ({listing(dict.fromkeys(form))})"
    text += f". Label: {roles.label}."
    gaps = np.isnan(x).sum(axis=0)
    parts = {
        "Numbers": [
            f"{c.name} ({c.unit})" if c.unit else c.name for c in columns if c.kind == "number"
        ],
        "Categories": [f"{c.name} ({c.width})" for c in columns if c.kind == "category"],
        "Missing values": [f"{c.name} {n:,}" for c, n in zip(columns, gaps, strict=True) if n],
        "Dropped": roles.dropped,
    }
    for title, items in parts.items():
        if items:
            text += f" {title}: {listing(items, 20)}."
    return Note(text)
