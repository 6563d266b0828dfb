"""The columns of a table, read as numbers, categories or names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.dataset import Labels
from clients.data.read import cells as read
from clients.data.read import limits, quantities
from clients.data.read.cells import Cells
from clients.data.read.missing_codes import NamedValue, named_values
from clients.data.read.sheets import Sheet, find_column
from clients.protocol.arrays import Array
from clients.protocol.data import DATE, Column, DataSpec
from clients.protocol.errors import ColumnError, InputError, Note, listing
from clients.protocol.labels import BLANK, fold

_MOST_FAULTS = 20


class Table:
    """The columns of one or more sheets under folded names, without the empty rows."""

    def __init__(
        self, sheets: Sequence[Sheet], spec: DataSpec, *, keep_empty: bool = False
    ) -> None:
        self._sheets, self._spec = sheets, spec
        self._starts = np.cumsum([0, *(sheet.cells.num_rows for sheet in sheets)])
        rows = int(self._starts[-1])
        limits.check_shape(sheets[0].name, rows)
        self.columns = _join([_named_columns(sheet, spec) for sheet in sheets], sheets)
        self.unlisted: dict[str, Cells] = {}
        """The columns that a site's policy keeps back, with all rows of all sheets."""
        if spec.only_columns is not None:
            for name in sorted(self.columns.keys() - set(map(fold, spec.only_columns))):
                self.unlisted[name] = self.columns.pop(name)
            if not self.columns:
                raise ColumnError("No column of the file may be read.")
        for column in spec.dictionary:
            find_column("dictionary", column.name, list(self.columns))
        self.named = named_values(spec.missing, self.columns)
        for value in self.named:
            find_column("missing", value.column, list(self.columns))
        self.units: dict[str, str] = {}
        self.date_forms: dict[str, str] = {}
        self.rows: Array = np.arange(rows)
        """Each row's number among all rows of all sheets."""
        self.notes: list[Note] = []
        self._faults: dict[str, str] = {}
        filled = np.full(rows, keep_empty)
        for name, cells in self.columns.items():
            if name == fold(spec.client_column):
                cells = read.blank(cells)
            if NamedValue(name, BLANK, is_missing=False) in self.named:
                cells = read.blank(cells, [BLANK])
            filled |= read.present(cells)
        self.keep(filled, "empty rows were skipped")

    def sheet_numbers(self) -> Array:
        """Return the sheet that each row came from."""
        return np.searchsorted(self._starts, self.rows, side="right") - 1

    def locate(self, row: int) -> str:
        """Name a row's place in its file."""
        number = np.searchsorted(self._starts, self.rows[row], side="right") - 1
        sheet, offset = self._sheets[number], self.rows[row] - self._starts[number]
        place = f"line {sheet.first_line + offset}" if sheet.first_line else f"row {offset + 1}"
        return f"{sheet.name}, {place}"

    def keep(self, kept: Array, what: str) -> None:
        """Drop the other rows, and say so."""
        if not kept.all():
            first = self.locate(int(kept.argmin()))
            self.notes.append(Note(f"{(~kept).sum():,} {what} (first: {first})."))
            self.columns = {name: cells.filter(kept) for name, cells in self.columns.items()}
            self.rows = self.rows[kept]
        if not len(self.rows):
            self.refuse_faults()
            raise InputError(f"{self._sheets[0].name} has no usable rows. Check the file.")

    @contextmanager
    def noting_fault(self, name: str) -> Iterator[None]:
        """Put off the refusal of a column, so that the user hears of all such columns at once."""
        try:
            yield
        except InputError as error:
            self._faults.setdefault(name, str(error))
            self.columns[name] = pa.chunked_array([pa.nulls(len(self.rows), pa.float64())])

    def refuse_faults(self, *remarks: str) -> None:
        """Refuse the columns that could not be read, if there are any."""
        faults = list(self._faults.values())
        if len(faults) > 1:
            heading = f"{len(faults)} columns cannot be read: {listing(self._faults, 200)}."
            heading += " Give each key once, and join its values with commas."
            faults = [heading, *faults[:_MOST_FAULTS]]
        if faults:
            raise InputError("\n".join([*faults, *remarks]))

    def reorder(self, order: Array) -> None:
        """Put the rows in another order."""
        self.columns = {name: cells.take(order) for name, cells in self.columns.items()}
        self.rows = self.rows[order]

    def _named_missing(self) -> list[tuple[str, str]]:
        """Return the columns and values that the key `missing` names."""
        return [(value.column, value.text) for value in self.named if value.is_missing]

    def blank_missing(self) -> None:
        """Empty the cells whose text is named as missing."""
        for name, value in self._named_missing():
            self.columns[name] = read.blank(self.columns[name], [value])

    def find_quantities(self, names: Sequence[str]) -> None:
        """Turn each named column into numbers, if it holds dates or numbers with a unit."""
        for name in names:
            with self.noting_fault(name):
                found = quantities.as_quantity(self.columns[name], name, self.locate)
                if found[1] == DATE:
                    self.date_forms[name] = quantities.date_form(self.columns[name])
                self.columns[name], self.units[name] = found

    def require_unit(self, column: Column) -> None:
        """Read a column in the unit that a model was trained on."""
        name, unit, form = column.name, column.unit, column.date_form
        self.units[name], self.date_forms[name] = unit, form
        if unit == DATE:
            self.columns[name] = quantities.as_days(self.columns[name], name, self.locate, form)
            return
        if unit == quantities.CLOCK:
            self.columns[name] = quantities.as_hours(self.columns[name], name, self.locate)
            return
        self.columns[name], found = quantities.without_unit(self.columns[name], name, self.locate)
        if found not in ("", unit):
            raise InputError(
                f"Column {name!r} is in {found!r}, and the model was trained on {unit!r}. "
                "Convert it."
            )

    def settle_numbers(self, names: Sequence[str]) -> str:
        """Return these columns' decimal mark, and empty the numbers that are named as missing."""
        mark = {"point": ".", "comma": ","}.get(self._spec.decimal)
        if mark is None:
            hint = any(sheet.separator == ";" for sheet in self._sheets)
            # Converting the unmistakable columns first spares large files the slow patterns.
            converted = {n: read.plain_numbers(self.columns[n]) for n in names}
            sure = [n for n in names if converted[n].type != self.columns[n].type]
            rest = {n: cells for n, cells in converted.items() if n not in sure}
            rest |= {n: self.columns[n].slice(0, 1000) for n in sure[:1]}
            mark = read.decimal_mark(rest, hint, self.locate)
            self.columns |= converted
            if mark == "," and self._spec.is_private:  # one cell would decide how others are read
                raise InputError(
                    "The numbers have decimal commas. Under epsilon, set decimal=comma."
                )
        for name, value in self._named_missing():
            unit, form = self.units.get(name, ""), self.date_forms.get(name, "")
            if (number := quantities.as_number(value, unit, form)) is not None:
                equal = read.as_numbers(self.columns[name], mark)[0] == number
                self.columns[name] = pc.if_else(equal, None, self.columns[name])
        return mark

    def numbers(self, name: str, mark: str, *, or_words: bool = False) -> Array | None:
        """Return a column as numbers, or with `or_words` None if it is mostly words."""
        cells = self.columns[name]
        values, other = read.as_numbers(cells, mark)
        is_all_text = or_words and np.isnan(values).all()
        if (
            other.any()
            and not is_all_text
            and (ends := self._limits(name, other, mark)) is not None
        ):
            values, other = np.where(other, ends, values), np.zeros_like(other)
        if or_words and other.sum() > (~np.isnan(values)).sum():
            return None
        if (bad := other | (np.abs(values) > 1e30)).any():
            row = int(bad.argmax())
            value = cells[row].as_py()
            raise InputError(
                f"{self.locate(row)}, column {name!r}: {value!r} is not a usable number. "
                + quantities.remedy_for_cells(name, cells.filter(bad))
            )
        return values

    def _limits(self, name: str, is_text: Array, mark: str) -> Array | None:
        """Return the numbers [rows] of a column's texts, if all are limits such as '> 89'."""
        numbers = {}
        for text in pc.unique(self.columns[name].filter(is_text)).to_pylist():
            numbers[text] = quantities.as_limit(text, mark)
            if np.isnan(numbers[text]):
                return None
        read_as = listing((f"{text!r} as {number:g}" for text, number in numbers.items()), 5)
        self._tell_only(f"Column {name!r} has limits, and they are read so: {read_as}.")
        return np.asarray(self.columns[name].to_pandas().map(numbers), float)

    def _tell_only(self, text: str) -> None:
        """Show a note without keeping it in the results, since it may quote one person's cell."""
        self.notes.append(Note(text, "progress"))

    def categories(
        self, name: str, spelling: Literal["auto", "as written", "by value"] = "auto"
    ) -> tuple[Array, Column]:
        """Return a column as positions in its list of categories, which ignores letter case.

        250.0 and 250.00 are two categories. But a column of whole numbers is the same whether
        they are written as 1, 2 or as 1.0, 2.0, as pandas writes one that has gaps.
        """
        cells = self.columns[name]
        cells = pc.utf8_lower(cells) if pa.types.is_string(cells.type) else cells
        codes, words = read.as_words(cells, as_written=True)
        is_whole = spelling == "auto" and read.are_whole_numbers(words)
        if is_whole or spelling == "by value" or "merges 1 and 1.0" in self._spec.quirks:
            codes, words = read.as_words(cells)
        column = Column(name, "category" if words else "empty", tuple(words))
        return np.where(codes < 0, np.nan, codes), column

    def as_spelt(self, column: Column) -> Column:
        """Return a column whose categories have the letter case of its cells."""
        if not column.categories:
            return column
        words = read.as_words(self.columns[column.name], as_written=True)[1]
        spelt = {word.lower(): word for word in words}
        return replace(column, categories=tuple(spelt.get(c, c) for c in column.categories))

    def labels(self, name: str) -> Labels:
        """Return a column of names without gaps. The commoner of 'Yes' and 'yes' names both."""
        codes, words = read.as_words(self.columns[name])
        usual: dict[str, str] = {}
        for code in np.argsort(-np.bincount(codes), kind="stable"):
            usual.setdefault(words[code].casefold(), words[code])
        if others := [word for word in words if word != usual[word.casefold()]]:
            read_as = listing((f"{word!r} as {usual[word.casefold()]!r}" for word in others), 5)
            self._tell_only(f"Letter case is ignored in column {name!r}: {read_as}.")
        ordered = Labels.of(np.array([usual[word.casefold()] for word in words]))
        return Labels(ordered.codes[codes], ordered.names)


def _named_columns(sheet: Sheet, spec: DataSpec) -> dict[str, Cells]:
    columns: dict[str, Cells] = {}
    for number, (header, cells) in enumerate(
        zip(sheet.cells.column_names, sheet.cells.columns, strict=True), 1
    ):
        if pa.types.is_nested(cells.type):
            raise InputError(f"{sheet.name}: column {header!r} holds lists. Save it without them.")
        name = fold(header)
        if NamedValue(name, BLANK, is_missing=False) in named_values(spec.missing, [name]):
            cells = read.blank(pc.fill_null(read.blank(pc.cast(cells, pa.string()), [""]), BLANK))
        elif pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        elif not pa.types.is_integer(cells.type):
            names_clients = name and name == fold(spec.client_column)
            missing = set(read.MISSING) - {"na"} if names_clients else read.MISSING  # NA is a place
            cells = read.blank(pc.cast(cells, pa.string()), missing)
        if not name and cells.null_count == len(cells):
            continue
        name = name or f"unnamed_{number}"
        columns[name] = cells
    return columns


def _join(parts: list[dict[str, Cells]], sheets: Sequence[Sheet]) -> dict[str, Cells]:
    for part, sheet in zip(parts, sheets, strict=True):
        if differing := part.keys() ^ parts[0].keys():
            raise InputError(
                f"{sheet.name} and {sheets[0].name} differ in the columns "
                f"{listing(sorted(differing))}. Give every file the same columns."
            )
    joined = {}
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        if len({piece.type for piece in pieces}) > 1:
            pieces = [pc.cast(piece, pa.string()) for piece in pieces]
        joined[name] = pa.chunked_array([c for p in pieces for c in p.chunks], pieces[0].type)
    return joined
