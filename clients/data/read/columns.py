"""From sheets of cells to a data set: which column is what, and what the user must be told."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from clients.data.cell_rule import count
from clients.data.dataset import Dataset, Labels
from clients.data.read import cells, limits
from clients.data.read.column_warnings import ask_about_codes, suspect_columns
from clients.data.read.copies import counted_once, find_copies
from clients.data.read.declared import check_declared, read_declared, with_declared_classes
from clients.data.read.grouping import group_names, people, with_groups
from clients.data.read.identifiers import (
    is_named_like_an_identifier,
    names_a_person,
    repeated_identifiers,
)
from clients.data.read.label_faults import label_fault
from clients.data.read.missing_codes import NamedValue, doubtful_code, error_cells, sure_codes
from clients.data.read.sheets import (
    Sheet,
    find_column,
    find_columns,
    find_label,
    with_distinct_headers,
)
from clients.data.read.table import Table
from clients.data.read.vetting import vetted
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, UNLISTED, Column, DataSpec
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.labels import BLANK

_FINEST_DETAIL = 1e-4
"""Single precision serves while it rounds a column by less than this share of its deviation."""
_ROW_NAMES = ("unnamed_1", "unnamed:_0", "rownames")
"""What the first column is called where R or pandas has saved its rows' names."""
_NO_LABEL = "(no_label)"


@dataclass(frozen=True)
class _Roles:
    """What each column is for. The inputs are sorted, so that a file's order changes nothing."""

    label: str
    client: str
    time: str
    group: str
    dropped: list[str]
    categorical: list[str]
    inputs: list[str]


class _Codes:
    """The codes for a missing value that a table has, and that the key `missing` leaves open."""

    def __init__(self, named: list[NamedValue], error_cells: list[NamedValue]) -> None:
        self._kept = {value._replace(is_missing=True) for value in named if not value.is_missing}
        self.sure = [value for value in error_cells if value not in self._kept]
        self.doubtful: dict[str, str] = {}

    def look_at(self, name: str, values: Array) -> None:
        """Search a column's numbers, before single precision rounds them."""
        found = [NamedValue(name, code) for code in sure_codes(values)]
        self.sure += [value for value in found if value not in self._kept]
        if (code := doubtful_code(values)) and NamedValue(name, code) not in self._kept:
            self.doubtful[name] = code


def to_dataset(sheets: Sequence[Sheet], spec: DataSpec, test_sheets: int = 0) -> Dataset:
    """Interpret sheets, of which the last `test_sheets` are the test split."""
    sheets = [with_distinct_headers(sheet, spec) for sheet in sheets]
    if not spec.has_label:
        sheets = list(map(_with_a_blank_label, sheets))
        allowed = spec.only_columns and (*spec.only_columns, _NO_LABEL)
        spec = replace(spec, label_column=_NO_LABEL, only_columns=allowed)
    table, training_sheets = Table(sheets, spec), len(sheets) - test_sheets
    roles = _roles(table, sheets, spec)
    label, client, time = roles.label, roles.client, roles.time

    table.blank_missing()
    errors = [
        NamedValue(n, e) for n in (*roles.inputs, label) for e in error_cells(table.columns[n])
    ]
    mark = _settle_numbers(table, roles, spec)
    blanks = table.columns[label].null_count
    _keep_usable_rows(table, roles, training_sheets)
    if time:
        table.refuse_faults()
        table.reorder(_order_in_time(table, time, mark, training_sheets))
    codes = _Codes(table.named, errors)
    x, columns = _inputs(table, roles, mark, spec, codes)

    y = table.numbers(label, mark) if spec.classes == REGRESSION else table.labels(label)
    assert y is not None
    if not (spec.dictionary and isinstance(y, Labels)):
        codes.look_at(label, _label_numbers(y))
    if isinstance(y, Labels) and len(y.names) > limits.MOST_CATEGORIES:
        raise InputError(
            f"label-column={label!r} has {len(y.names):,} values, and the limit is "
            f"{limits.MOST_CATEGORIES:,} classes. To predict a number, set model=linear, "
            "or classes=none for effects, trees or a network."
        )
    owners = table.labels(client) if client else None
    if sheets[0].owner and not spec.site:
        owners = Labels.of(np.array([sheet.owner for sheet in sheets])[table.sheet_numbers()])
    notes = (
        Note(_account(sheets, x, columns, roles, mark)),
        *_names_read(y, owners, table),
        *table.notes,
        *ask_about_codes(codes.doubtful, spec),
    )
    test_rows = int((table.sheet_numbers() >= training_sheets).sum())
    dataset = Dataset(x, y, owners, tuple(columns), test_rows=test_rows, notes=notes)
    dataset = replace(dataset, missing_codes=tuple(map(str, codes.sure)))
    if isinstance(y, Labels):
        dataset = replace(dataset, label_fault=label_fault(y, label, blanks, table.locate))
    if spec.is_private:
        numbers = (own for own, column in zip(x.T, columns, strict=True) if column.kind == "number")
        dataset = replace(dataset, is_widened=not any(map(_needs_double_precision, numbers)))
    if roles.group:
        dataset = with_groups(dataset, table.columns[roles.group], roles.group)
    dataset = _checked(dataset, table, roles, spec, table.numbers(time, mark) if time else None)
    if (declared := spec.declared_label) and declared.categories:
        dataset = with_declared_classes(dataset, declared)
    return dataset


def _with_a_blank_label(sheet: Sheet) -> Sheet:
    zeros = np.zeros(sheet.cells.num_rows, int)
    return replace(sheet, cells=sheet.cells.append_column(_NO_LABEL, [zeros]))


def _settle_numbers(table: Table, roles: _Roles, spec: DataSpec) -> str:
    """Take the units off the columns that may hold numbers, and return the decimal mark."""
    names = [name for name in roles.inputs if name not in roles.categorical]
    if spec.classes == REGRESSION:
        names.append(roles.label)
    if roles.time:
        names.append(roles.time)
    declared = {column.name: column for column in spec.dictionary if column.usual}
    table.find_quantities([name for name in names if name not in declared])
    for name in names:
        if name in declared and declared[name].unit:
            with table.noting_fault(name):
                table.require_unit(declared[name])
    return table.settle_numbers(names)


def _keep_usable_rows(table: Table, roles: _Roles, training_sheets: int) -> None:
    for role, name in (("label", roles.label), ("client", roles.client), ("group", roles.group)):
        if name:
            table.keep(cells.present(table.columns[name]), f"rows without a {role} were left out")
    if roles.group and (is_test := table.sheet_numbers() >= training_sheets).any():
        groups = group_names(table.columns[roles.group])[0]
        is_known = is_test & np.isin(groups, groups[~is_test])
        table.keep(~is_known, "test rows were left out, as their groups are in the training split")


def _label_numbers(y: Labels | Array) -> Array:
    if not isinstance(y, Labels):
        return y
    return np.asarray(pd.to_numeric(pd.Series(y.names), errors="coerce"), float)


def _roles(table: Table, sheets: Sequence[Sheet], spec: DataSpec) -> _Roles:
    names = list(table.columns)
    label = find_label(names, spec.label_column)
    client = find_column("client-column", spec.client_column, names) if spec.client_column else ""
    time = find_column("time-column", spec.time_column, names) if spec.time_column else ""
    group = find_column("group-column", spec.group_column, names) if spec.group_column else ""
    dropped = find_columns("drop-columns", spec.drop_columns, names)
    categorical = find_columns("categorical-columns", spec.categorical_columns, names)
    if label in (client, time, group, *dropped):
        raise InputError(
            f"label-column={label!r} is also the client, time or group column, or dropped. Change "
            "one."
        )
    for value in table.named:
        is_stray_blank = value.text == BLANK and value.column != label
        if not value.is_missing and (is_stray_blank or value.text.lower() in cells.MISSING):
            raise InputError(
                f"missing={str(value)!r}: != keeps a code such as 9999, or with '{BLANK}' the "
                "label's blank cells. Leave it out."
            )
    categorical += [name for sheet in sheets for name in sheet.declared_categories]
    for name in filter(
        is_named_like_an_identifier, names
    ):  # 207a is no slip among patients' numbers
        if cells.as_numbers(table.columns[name], ".")[1].any():
            categorical.append(name)
    inputs = set(names) - {label, client, time, group, *dropped}
    if spec.dictionary:
        categorical = [column.name for column in spec.dictionary if column.categories]
        dropped += sorted(inputs - {column.name for column in spec.dictionary})
        inputs -= set(dropped)
    elif "keeps row names" not in spec.quirks and names[0] in inputs.intersection(_ROW_NAMES):
        longest = np.bincount(table.sheet_numbers()).max()
        if pc.count_distinct(table.columns[names[0]]).as_py() >= longest:
            inputs.remove(names[0])
            dropped.append(names[0])
    if not inputs:
        raise InputError(f"{sheets[0].name} has no input column beside {listing(names)}. Add one.")
    return _Roles(label, client, time, group, dropped, categorical, sorted(inputs))


def _checked(
    dataset: Dataset, table: Table, roles: _Roles, spec: DataSpec, times: Array | None
) -> Dataset:
    """Look for what would make a result misleading, and settle what the model gets."""
    copied, is_first = _copies(dataset, spec, times)
    if spec.seeks_identifier or not spec.independent_rows:
        dataset = _with_identifier(dataset, table, roles, spec, is_first & ~copied)
    dataset = counted_once(dataset, copied, spec)
    if not spec.dictionary:
        dataset = vetted(dataset, spec.min_count)
    limits.check_inputs(len(dataset.x), dataset.vetted or dataset.columns)
    return replace(dataset, notes=(*dataset.notes, *suspect_columns(dataset, spec)))


def _copies(dataset: Dataset, spec: DataSpec, times: Array | None) -> tuple[Array, Array]:
    """Mark the copied rows, and each group's first row. Rows of one group may be equal."""
    if not dataset.groups:
        return find_copies(dataset, spec, times), np.ones(len(dataset.x), bool)
    codes = dataset.groups.codes
    is_first = np.isin(np.arange(len(codes)), np.unique(codes, return_index=True)[1])
    copied = find_copies(
        dataset.keeping(is_first), spec, None if times is None else times[is_first]
    )
    return np.isin(codes, codes[is_first][copied]), is_first


def _with_identifier(
    dataset: Dataset, table: Table, roles: _Roles, spec: DataSpec, distinct: Array
) -> Dataset:
    """Look for a column whose values repeat among the rows marked in `distinct`."""
    values = {c.name: x[distinct] for c, x in zip(dataset.columns, dataset.x.T, strict=True)}
    values[roles.label] = dataset.targets[distinct]
    owners = dataset.owners.codes if dataset.owners else np.zeros(len(distinct), int)
    # A server must not hide a site's identifier from the cell rule by giving it another role.
    more = filter(None, (roles.client, roles.time)) if spec.site else ()
    columns = {name: table.columns[name] for name in (*roles.dropped, *roles.inputs, *more)}
    columns |= {name: cells.take(table.rows) for name, cells in table.unlisted.items()}
    among = {name: cells.filter(distinct) for name, cells in columns.items()}
    among = {name: own for name, own in among.items() if not table.units.get(name)}
    names = repeated_identifiers(among, values, owners[distinct])
    dataset = _with_people(dataset, [people(columns[name], owners) for name in names[:1]])
    # A few people with several rows are too few to group by, and must still count once.
    numbered = (people(columns[name], owners) for name in filter(names_a_person, among))
    dataset = _with_people(dataset, [own for own in numbered if 2 * len(set(own)) > len(own)])
    if not names:
        return dataset
    dataset = replace(dataset, identifier=names[0])
    if spec.independent_rows:
        return dataset
    name, rival, *_ = (UNLISTED if name in table.unlisted else name for name in (*names, ""))
    text = (
        f"column {name!r} looks like an identifier that several rows share, such as one patient's "
        "visits. Such rows are not independent. Name it with group-column, or if they are after "
        "all, set independent-rows=true."
    )
    repeats = replace(dataset.repeats, identifier=name, rival=rival)
    notes = (*dataset.notes, warning(text, quotes_no_cell=True))
    return replace(dataset, notes=notes, repeats=repeats)


def _with_people(dataset: Dataset, numberings: list[Array]) -> Dataset:
    """Count people by the numbering that makes the fewest of them."""
    rows = np.arange(len(dataset.x))
    fewest = min([dataset.people, *numberings], key=lambda own: count(own, rows))
    return replace(dataset, people=fewest)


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
    table: Table, roles: _Roles, mark: str, spec: DataSpec, codes: _Codes
) -> tuple[Array, list[Column]]:
    """Return the inputs [rows, columns], in float64 where float32 would blur one.

    Under `epsilon` they are always in float64, or one row could decide how the others are rounded.
    """
    exact = "single precision" not in spec.quirks
    precision = np.float64 if spec.is_private else np.float32
    x: Array = np.empty((len(table.rows), len(roles.inputs)), precision)
    columns, declared = [], {column.name: column for column in spec.dictionary}
    for index, name in enumerate(roles.inputs):
        with table.noting_fault(name):
            if name in declared:
                values, column = read_declared(table, declared[name], mark)
                check_declared(table, column, values, is_private=spec.is_private)
            else:
                values, column = _read_column(
                    table, name, mark, is_category=name in roles.categorical
                )
            if not spec.has_label:  # which may be any column, and whose spelling matters
                column = table.as_spelt(column)
            if column.kind == "number":
                codes.look_at(name, values)
            if exact and column.kind == "number" and _needs_double_precision(values):
                x = x.astype(np.float64, copy=False)
            x[:, index] = values
            columns.append(column)
    table.refuse_faults()
    return x, columns


def _read_column(table: Table, name: str, mark: str, *, is_category: bool) -> tuple[Array, Column]:
    values = None if is_category else table.numbers(name, mark, or_words=True)
    if values is None:
        return table.categories(name)
    if np.isnan(values).all():
        return values, Column(name, "empty")
    unit, form = table.units.get(name, ""), table.date_forms.get(name, "")
    return values, Column(name, "number", unit=unit, date_form=form)


def _needs_double_precision(values: Array) -> bool:
    known = values[~np.isnan(values)]
    rounding = np.abs(known - known.astype(np.float32)).max(initial=0)
    return bool(rounding and np.ptp(known) and rounding > _FINEST_DETAIL * known.std())


def _names_read(y: Labels | Array, owners: Labels | None, table: Table) -> Iterator[Note]:
    """Name the classes and the clients, and point at a client with one row, as a total has."""
    if not isinstance(y, Labels) and len(np.unique(y)) <= 2:  # a site without events says it too
        yield warning(
            "the label has no more than two values, and is predicted as a number. For error rates "
            "of a linear classifier, set model=logistic.",
            quotes_no_cell=True,
        )
    if isinstance(y, Labels):  # some may be rare, and the results name those that are used
        yield Note(f"Classes: {listing(y.names)}.", "progress")
    if owners:
        yield Note(f"Clients: {listing(owners.names)}.")
        counts = np.bincount(owners.codes)
        if counts.min() == 1 and np.median(counts) > 1:
            row = int((owners.codes == counts.argmin()).argmax())
            yield warning(
                f"the client {owners.names[counts.argmin()]!r} has only one row "
                f"({table.locate(row)}). Correct or remove it if it is a typo or a total."
            )


def _account(
    sheets: Sequence[Sheet], x: Array, columns: list[Column], roles: _Roles, mark: str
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
        "Dropped": roles.dropped,
    }
    return " ".join(
        [
            f"Read {len(x):,} rows from {listing(dict.fromkeys(s.name for s in sheets), 4)}"
            + (f" ({manner})." if manner else "."),
            f"Label: {roles.label}.",
            *(f"{title}: {listing(items, 20)}." for title, items in parts.items() if items),
        ]
    )
