"""The cells of one file, and the names of its columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count, pairwise, zip_longest

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.read import limits
from clients.data.read.cells import MISSING, is_text
from clients.protocol.data import DataSpec
from clients.protocol.errors import ColumnError, InputError, listing, suggest
from clients.protocol.labels import fold

SAMPLED_LINES = 200
"""How many lines are looked at to find the header and the separator."""

_USUAL_LABELS = ("label", "target", "class", "character", "y")
_NUMBER = re.compile(r"[-+]?[.,]?\d[-+\d.,:/eE ]*")


@dataclass(frozen=True)
class Sheet:
    """The cells of one file.

    Attributes:
        first_line: Where its rows start; 0 if the format has no lines.
        form: How it was saved, in words for the user.
        separator: What stands between its cells, if it is delimited text.
        title: Its name in its workbook, if it comes from one.
    """

    name: str
    cells: pa.Table
    first_line: int = 0
    form: tuple[str, ...] = ()
    separator: str = ""
    title: str = ""

    @property
    def names(self) -> list[str]:
        """The folded headers. A column without one is called by its number."""
        headers = enumerate(self.cells.column_names, 1)
        return [fold(header) or f"unnamed_{number}" for number, header in headers]

    @property
    def declared_categories(self) -> list[str]:
        """The columns whose type says that they hold categories, even if those are numbers."""
        return [fold(f.name) for f in self.cells.schema if pa.types.is_dictionary(f.type)]


def with_distinct_headers(sheet: Sheet, spec: DataSpec) -> Sheet:
    """Number the second and later columns of one name, unless it is unclear which a key means."""
    keys = (spec.label_column, spec.client_column, spec.group_column, spec.time_column)
    roles = {*map(fold, keys), *(() if spec.label_column else _USUAL_LABELS)}
    headers, form = sheet.cells.column_names, sheet.form
    taken, seen = set(map(fold, headers)), set()
    for at, header in enumerate(sheet.cells.column_names):
        if (name := fold(header)) and name in seen:
            if name in roles:
                raise InputError(
                    f"{sheet.name} has two columns named {header!r}. Rename the one that is not "
                    "meant, and if it repeats the other, name it in drop-columns."
                )
            headers[at] = next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in taken)
            taken.add(headers[at])
            form += (f"column {at + 1}, a further {header!r}, is called {headers[at]}",)
        seen.add(name)
    return replace(sheet, cells=sheet.cells.rename_columns(headers), form=form)


def find_column(key: str, wanted: str, names: Collection[str]) -> str:
    """Return the header that the value `wanted` of the configuration key `key` means."""
    for name in names:
        if fold(name) == fold(wanted):
            return name
    raise ColumnError(
        f"{key}: there is no column {wanted!r}.",
        f"{suggest(wanted, names)} The columns are {listing(names, 20)}.",
    )


def find_columns(key: str, value: str, names: Collection[str]) -> list[str]:
    """Return the headers that a key lists. A header may have commas of its own."""
    parts, found, known = value.split(","), [], set(map(fold, names))
    while parts:
        whole = (n for n in range(len(parts), 1, -1) if fold(",".join(parts[:n])) in known)
        length = next(whole, 1)
        if wanted := ",".join(parts[:length]).strip():
            found.append(find_column(key, wanted, names))
        parts = parts[length:]
    return found


def find_label(names: Collection[str], wanted: str) -> str:
    """Return the label's header: the one asked for, or else the one with a usual name."""
    usual = [name for name in names if fold(name) in _USUAL_LABELS]
    if not wanted and len(usual) != 1:
        raise ColumnError(
            "Which column is to be predicted?", f" Set label-column to one of {listing(names, 20)}."
        )
    return find_column("label-column", wanted or usual[0], names)


def find_header(rows: list[list[str]], spec: DataSpec, name: str) -> tuple[list[str], int]:
    """Return the columns' names, and how many of a file's first `rows` come before its data.

    The table starts at the first row that names the label, or else is about as full as the
    fullest. What stands above it is a title.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if max(filled, default=0) == 0:
        raise InputError(f"{name} is empty. Give a table with a header and rows.")
    full = [index for index, cells in enumerate(filled) if cells > max(filled) / 2]
    if spec.header is False:
        return [f"column_{number + 1}" for number in range(len(rows[full[0]]))], full[0]
    # Under a site's policy the server must not make a patient's row the header, by naming a cell.
    label = "" if spec.site else fold(spec.label_column)
    start = next((at for at in full if label and label in map(fold, rows[at])), full[0])
    if spec.header == "auto" and _looks_like_data(rows[start], rows[start + 1 :]):
        raise InputError(
            f"{name} seems to have no header: its row {listing(rows[start], 8)} looks like the "
            "rows below it. Set header=false and call the columns by number, as in "
            f"label-column=column_{len(rows[start])}. If that row is the header, set header=true."
        )
    return rows[start], start + 1


def _looks_like_data(first: list[str], below: list[list[str]]) -> bool:
    """Whether a row has numbers above numbers, and words that recur in their own columns."""
    numbers, recurs = [], []
    for cell, column in zip(first, zip_longest(*below, fillvalue=""), strict=False):
        values = [value.strip() for value in column if value.strip().lower() not in MISSING]
        if not values or (cell := cell.strip()).lower() in MISSING:
            continue
        if 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values):
            if not _NUMBER.fullmatch(cell):
                return False
            numbers.append(cell)
        elif 2 * len(set(values)) <= len(values):
            recurs.append(cell in values)
    if 2 * sum(recurs) > len(recurs):
        return True
    if any(fold(cell) in _USUAL_LABELS and len(cell) > 1 for cell in first):
        return False
    # Columns are often named 0, 1, 2 or by years.
    counting = all(a.isdigit() and b == str(int(a) + 1) for a, b in pairwise(numbers))
    return not counting


def refuse_long_cells(table: pa.Table, name: str) -> None:
    """Refuse a table that has a text beyond the limit."""
    for cells in filter(is_text, table.columns):
        if (pc.max(pc.utf8_length(cells)).as_py() or 0) > limits.LONGEST_CELL:
            raise limits.long_cell(name)


def frame_sheet(frame: pd.DataFrame, name: str) -> Sheet:
    """Convert a DataFrame, without its index. A column of mixed objects becomes text."""
    columns = [_cells_of(column) for _, column in frame.items()]
    return Sheet(name, pa.table(columns, [*map(str, frame.columns)]))


def _cells_of(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        kind = column.cat.categories.inferred_type
        if kind == "integer":  # Parquet keeps only categories that are text
            column = column.cat.rename_categories(str)
        elif kind != "string":  # such as Stata's numbers, of which a few have a label
            column = column.astype(object)
    return pa.array(column.astype("string") if column.dtype == object else column)
