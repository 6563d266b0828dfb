"""The columns of a table, read as numbers, categories or names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.dataset import Labels
from clients.data.read import limits
from clients.data.read.cells import (
    MISSING,
    Cells,
    are_whole_numbers,
    as_numbers,
    as_words,
    blank,
    decimal_mark,
    in_lower_case,
    is_text,
    numbers_or_text,
    present,
)
from clients.data.read.missing_codes import NamedValue, named_values
from clients.data.read.quantities import Texts, as_limit, as_number
from clients.data.read.sheets import Sheet, find_column, with_distinct_headers
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, Column, DataSpec
from clients.protocol.errors import ColumnError, InputError, Note, listing
from clients.protocol.labels import BLANK, fold

_MOST_FAULTS = 20
_LARGEST_NUMBER = 1e30
_MISSING_CLIENTS = set(MISSING) - {"na"}  # which may name a place


class Table:
    """The columns of one or more sheets under folded names, without the empty rows.

    Attributes:
        rows: Each row's number among all rows of all sheets.
        unlisted: The columns that a site's policy keeps back, with all rows of all sheets.
        named: The entries of the key `missing`.
        mark: The decimal mark, once `settle_numbers` has found it.
        quantities: The columns that had a unit, dates among them.
    """

    def __init__(
        self, sheets: list[Sheet], spec: DataSpec, test_rows: int = 0, *, keep_empty: bool = False
    ) -> None:
        """The last `test_rows` of the sheets are the test split."""
        self.sheets, self.spec = [with_distinct_headers(sheet, spec) for sheet in sheets], spec
        self._starts = np.cumsum([0, *(len(sheet.cells) for sheet in sheets)])
        total = self._starts[-1]
        limits.check_shape(sheets[0].name, total)
        self.rows, self._first_test = np.arange(total), total - test_rows
        self.mark = "," if spec.decimal == "comma" else "."
        self.quantities: dict[str, Column] = {}
        self.notes: list[Note] = []
        self._faults: dict[str, str] = {}

        written = _join(self.sheets)
        self.columns = {name: blank(cells) for name, cells in written.items()}
        allowed = set(written if spec.only_columns is None else map(fold, spec.only_columns))
        self.unlisted = {name: self.columns.pop(name) for name in sorted(written.keys() - allowed)}
        if self.unlisted and not self.columns:
            raise ColumnError("No column of the file may be read.")
        for column in spec.dictionary:
            find_column("dictionary", column.name, self.columns)
        self.named = named_values(spec.missing, self.columns)
        for value in self.named:
            find_column("missing", value.column, self.columns)

        is_filled = np.full(total, keep_empty)
        for name, cells in self.columns.items():
            is_filled |= present(cells)
            if NamedValue(name, BLANK, is_missing=False) in self.named:
                texts = blank(written[name].cast("string"), [""])
                self.columns[name] = blank(texts.fill_null(BLANK))
            elif name == fold(spec.client_column):
                self.columns[name] = blank(written[name], _MISSING_CLIENTS)
        self.keep(is_filled, "empty rows were skipped")

    @property
    def is_test(self) -> Array:
        """Marks the rows of the test split."""
        return self.rows >= self._first_test

    def sheet_of(self, rows: int | slice = slice(None)) -> Array:
        """Return the number of the sheet that one row, or each row, came from."""
        return np.searchsorted(self._starts, self.rows[rows], side="right") - 1

    def locate(self, row: int) -> str:
        """Name a row's place in its file."""
        number = self.sheet_of(row)
        sheet, offset = self.sheets[number], self.rows[row] - self._starts[number]
        place = f"line {sheet.first_line + offset}" if sheet.first_line else f"row {offset + 1}"
        return f"{sheet.name}, {place}"

    def take(self, rows: Array) -> None:
        """Keep these rows, in this order."""
        self.columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        self.rows = self.rows[rows]

    def keep(self, kept: Array, what: str) -> None:
        """Drop the rows that are not marked in `kept`, and say so."""
        if not kept.any():
            self.refuse_faults()
            raise InputError(f"{self.sheets[0].name} has no usable rows. Check the file.")
        if not kept.all():
            first = self.locate(int(kept.argmin()))
            self.notes.append(Note(f"{(~kept).sum():,} {what} (first: {first})."))
            self.take(np.flatnonzero(kept))

    def keep_rows_with(self, role: str, name: str) -> None:
        """Drop the rows that have no value in the column with this role, if there is one."""
        if name:
            self.keep(present(self.columns[name]), f"rows without a {role} were left out")

    @contextmanager
    def noting_fault(self, name: str) -> Iterator[None]:
        """Put off the refusal of a column, so that the user hears of all such columns at once."""
        try:
            yield
        except InputError as error:
            self._faults.setdefault(name, str(error))
            self.columns[name] = pa.chunked_array([pa.nulls(len(self.rows), "float64")])

    def refuse_faults(self, *remarks: str) -> None:
        """Refuse the columns that could not be read, if there are any."""
        faults = list(self._faults.values())
        if len(faults) > 1:
            heading = (
                f"{len(faults)} columns cannot be read: {listing(self._faults, 200)}. Give each "
                "key once, and join its values with commas."
            )
            faults = [heading, *faults[:_MOST_FAULTS]]
        if faults:
            raise InputError("\n".join([*faults, *remarks]))

    def blank_missing(self) -> None:
        """Empty the cells whose text the key `missing` names."""
        for name, text, is_missing in self.named:
            if is_missing:
                self.columns[name] = blank(self.columns[name], [text])

    def settle_numbers(self, names: list[str], known: Iterable[Column]) -> None:
        """Take the units off the columns that may hold numbers, and find their decimal mark.

        Then empty the cells whose number the key `missing` names. Nothing is guessed of the unit
        of a `known` column, which is a model's or a dictionary's.
        """
        by_name = {column.name: column for column in known if column.kind == "number"}
        for name in names:
            with self.noting_fault(name):
                self._take_off_unit(name, by_name.get(name))
        if self.spec.decimal == "auto":
            texts = {name: self.columns[name] for name in names if is_text(self.columns[name])}
            has_semicolons = any(sheet.separator == ";" for sheet in self.sheets)
            self.mark = decimal_mark(texts, has_semicolons, self.locate)
            if self.mark == "," and self.spec.is_private:  # one cell would change other rows
                raise InputError(
                    "The numbers have decimal commas. Under epsilon, set decimal=comma."
                )
        for name, text, is_missing in self.named:
            column, cells = self.quantities.get(name, Column(name)), self.columns[name]
            number = as_number(text, column.unit, column.date_form)
            if is_missing and number is not None:
                is_named = as_numbers(cells, self.mark)[0] == number
                self.columns[name] = pc.if_else(is_named, None, cells)

    def _take_off_unit(self, name: str, known: Column | None) -> None:
        found = None
        if known and known.unit:
            found = self._texts(name).in_unit_of(known)
        elif not known and is_text(self.columns[name]):
            found = self._texts(name).as_quantity()
        if found and found.unit:
            self.columns[name], unit, form = found
            self.quantities[name] = known or Column(name, unit=unit, date_form=form)

    def _texts(self, name: str) -> Texts:
        return Texts(self.columns[name], name, self.locate)

    def numbers(self, name: str, *, or_words: bool = False) -> Array | None:
        """Return a column as numbers, or with `or_words` None if it is mostly words."""
        values, is_word = as_numbers(self.columns[name], self.mark)
        may_be_limits = is_word.any() and not (or_words and np.isnan(values).all())
        if may_be_limits and (ends := self._limits(name, is_word)) is not None:
            values, is_word = np.where(is_word, ends, values), np.zeros_like(is_word)
        if or_words and is_word.sum() > (~np.isnan(values)).sum():
            return None
        if (is_bad := is_word | (abs(values) > _LARGEST_NUMBER)).any():
            self._texts(name).refuse_all_but(~is_bad, "a usable number")
        return values

    def _limits(self, name: str, is_word: Array) -> Array | None:
        """Return the numbers [rows] of a column's words, if all are limits such as '> 89'."""
        numbers = {}
        for text in self.columns[name].filter(is_word).unique().to_pylist():
            numbers[text] = as_limit(text, self.mark)
            if np.isnan(numbers[text]):
                return None
        read_as = listing((f"{text!r} as {number:g}" for text, number in numbers.items()), 5)
        self._tell_only(f"Column {name!r} has limits, and they are read so: {read_as}.")
        return self.columns[name].to_pandas().map(numbers)

    def _tell_only(self, text: str) -> None:
        """Show a note without keeping it in the results, since it may quote one person's cell."""
        self.notes.append(Note(text, "progress"))

    def categories(self, name: str, *, by_value: bool | None = None) -> tuple[Array, Column]:
        """Return a column as positions in its list of categories, which ignores letter case.

        250.0 and 250.00 are two categories, unless they are compared `by_value`. That is the
        default only for different whole numbers, which pandas writes as 1.0, 2.0 if there are gaps.
        """
        cells = in_lower_case(self.columns[name])
        codes, words = as_words(cells, as_written=True)
        if by_value is None:
            by_value = are_whole_numbers(words)
        if by_value or "merges 1 and 1.0" in self.spec.quirks:
            codes, words = as_words(cells)
        if not self.spec.has_label:  # then any column may be the label, whose letter case is kept
            _, written = as_words(self.columns[name], as_written=True)
            spelt = {word.lower(): word for word in written}
            words = [spelt.get(word, word) for word in words]
        column = Column(name, "category" if words else "empty", tuple(words))
        return np.where(codes < 0, np.nan, codes), column

    def labels(self, name: str) -> Labels:
        """Return a column of names without gaps. The commoner of 'Yes' and 'yes' names both."""
        codes, words = as_words(self.columns[name])
        usual: dict[str, str] = {}
        for code in np.argsort(-np.bincount(codes), kind="stable"):
            usual.setdefault(words[code].casefold(), words[code])
        spelt = {word: usual[word.casefold()] for word in words}
        if others := [f"{word!r} as {spelt[word]!r}" for word in words if word != spelt[word]]:
            self._tell_only(f"Letter case is ignored in column {name!r}: {listing(others, 5)}.")
        ordered = Labels.of(np.array([*spelt.values()]))
        return Labels(ordered.codes[codes], ordered.names)

    def targets(self, name: str) -> Any:
        """Return the label's column: `Labels`, or the numbers [rows] of a regression."""
        return self.numbers(name) if self.spec.classes == REGRESSION else self.labels(name)


def _join(sheets: list[Sheet]) -> dict[str, Cells]:
    """Put the sheets' rows below each other. A column whose type differs becomes text."""
    parts = list(map(_columns_by_name, sheets))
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
            pieces = [piece.cast("string") for piece in pieces]
        joined[name] = pa.chunked_array([c for p in pieces for c in p.chunks], pieces[0].type)
    return joined


def _columns_by_name(sheet: Sheet) -> dict[str, Cells]:
    """Return a sheet's columns by name, without those that have neither a header nor a value."""
    columns, headers = {}, sheet.cells.column_names
    for name, header, cells in zip(sheet.names, headers, sheet.cells.columns, strict=True):
        if pa.types.is_nested(cells.type):
            raise InputError(f"{sheet.name}: column {header!r} holds lists. Save it without them.")
        cells = numbers_or_text(cells)
        if fold(header) or present(blank(cells)).any():
            columns[name] = cells
    return columns
