"""Values that stand for a missing one: those that the key `missing` names, and the usual ones."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from clients.data.read.cells import ERROR_CELL, Cells, is_text, matches
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.labels import fold

_DOUBTFUL = re.compile(r"-?(9+|9+[78]|88+|77+)(\.9+)?|-1|0")
_SIZES = [
    *(digit * length for digit in "789" for length in range(4, 13)),
    *("9" * length + last for length in range(3, 12) for last in ("7", "8", ".9", ".99")),
    *("32767", "32768", "2147483647", "2147483648"),  # the limits of integers, and R's NA
]
_SURE = {float(sign + size): sign + size for size in _SIZES for sign in ("", "-")}


class NamedValue(NamedTuple):
    """An entry of the key `missing`: `chol=0` is missing, and `income!=9999` is not."""

    column: str
    text: str
    is_missing: bool = True

    def __str__(self) -> str:
        return f"{self.column}{'=' if self.is_missing else '!='}{self.text}"


def named_values(key: str, columns: Collection[str]) -> list[NamedValue]:
    """Split the key `missing`. The names of these `columns` may have commas and equals signs."""
    found = []
    while key := key.lstrip(", \t"):
        signs = list(re.finditer("!?=", key))
        if not signs:
            raise InputError(f"missing={key!r}: write it as column=value, such as chol=0.")
        sign = next((sign for sign in signs if fold(key[: sign.start()]) in columns), signs[0])
        column = fold(key[: sign.start()])
        text, _, key = key[sign.end() :].partition(",")
        found.append(NamedValue(column, text.strip(), is_missing=sign[0] == "="))
    return found


class FoundCodes:
    """The codes for a missing value that a table has, and that the key `missing` leaves open.

    Each is written as an entry of that key.
    """

    def __init__(self, named: list[NamedValue]) -> None:
        self._named = named
        self.sure: list[str] = []
        self.doubtful: list[str] = []

    def look_at_text(self, name: str, cells: Cells) -> None:
        """Search a column for the errors that a spreadsheet leaves, such as #DIV/0!."""
        if is_text(cells) and pc.any(pc.starts_with(cells, "#")).as_py():
            errors = cells.filter(matches(cells, ERROR_CELL)).unique().to_pylist()
            self.sure += self._entries(name, sorted(errors))

    def look_at_numbers(self, name: str, values: Array) -> None:
        """Search a column's numbers, before single precision rounds them."""
        values = values[~np.isnan(values)]
        if len(values):
            self.sure += self._entries(name, _sure_codes(values))
            self.doubtful += self._entries(name, _doubtful_codes(values))

    def _entries(self, name: str, codes: list[str]) -> list[str]:
        return [f"{name}={code}" for code in codes if (name, code, False) not in self._named]


def _sure_codes(values: Array) -> list[str]:
    """Return the usual codes of four digits or more that lie far from a column's other values."""
    if not (values.min() in _SURE or values.max() in _SURE):
        return []
    is_usual = np.isin(values, list(_SURE))
    if is_usual.all():
        return []
    lowest, highest = values[~is_usual].min(), values[~is_usual].max()
    return [
        _SURE[code]
        for code in np.unique(values[is_usual])
        if max(lowest - code, code - highest) > highest - lowest or code < 0 <= lowest
    ]


def _doubtful_codes(values: Array) -> list[str]:
    """Return the lowest value, or else the highest, if it may be a code and stands apart."""
    for end in (values.min(), values.max()):
        code = f"{end:.12g}" if end % 1 == 0 else f"{end:.6g}"
        if len(values) < 20 or not _DOUBTFUL.fullmatch(code):
            continue
        rest = values[values != end]
        if (distinct := len(np.unique(rest))) < 2:
            continue
        gap = abs(rest - end).min()
        is_beyond_range = abs(end) > 1 and gap > np.ptp(rest)
        is_set_apart = gap > rest.std() or end < 0 <= rest.min()
        if is_beyond_range or (is_set_apart and distinct >= 10 and len(values) - len(rest) >= 5):
            return [code]
    return []
