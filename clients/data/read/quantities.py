"""Columns of text that hold quantities: dates, clock times, limits, and numbers with a unit."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.read.cells import (
    Cells,
    Locate,
    as_numbers,
    blank_among_numbers,
    is_text,
    matches,
    present,
)
from clients.protocol.arrays import Array
from clients.protocol.data import DATE, Column
from clients.protocol.errors import InputError, as_typed, listing

CLOCK = "time of day in hours"
_ISO = "dates like 2021-03-14"
_FIRST_DAY = pd.Timestamp("1970-01-01T00:00Z")
_FEW_TEXTS = 20
_SAMPLED_CELLS = 2000
_NUMBER = r"[-+\x{2212}]?[.,]?\d(?:[\d.,' \x{a0}\x{202f}]*\d)?"
_WITH_UNIT = (
    rf"^(?P<sign>-?)(?P<before>\p{{Sc}}?)\s*(?P<number>{_NUMBER})\s*"
    r"(?P<after>(?:[\pL%°\p{Sc}][\pL/. ]{0,11}[23²³]?)?)$"
)
_LIKE_DATE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([T ].*)?|(19|20)\d\d-\d\d"
    r"|\d{1,2}[- ]\pL{3,9}[- ]\d{2,4}.*|\pL{3,9}\.? \d{1,2},? \d{4}.*)$"
)
_LIKE_CLOCK = (
    r"^(?P<hours>[01]?\d|2[0-4]):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"\s*(?P<half>[AaPp])?\.?(?:[Mm]\.?)?$"
)
_LIMIT = re.compile(r"(?P<sign>[<>]=?|[≤≥]|)\s*(?P<number>-?[\d.,]+)\s*\+?")
_LIKE_NUMBER = rf"^([<>]=?|[≤≥])?\s*{_NUMBER}([eE][-+]?\d+)?[.+]?$"
_LIKE_ADDRESS = r"^\d+\pL?,? +\p{Lu}\pL+\.? +\pL"
_MOSTLY_DIGITS = r"^[^\pL]*\d[^\pL]*[\pL%°/. ]{0,12}$"
# Years of two digits are left out: 03/04/65 does not say its century.
_DAYS = [
    "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m.%d.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d",
    "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
]  # fmt: skip
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATE_FORMATS = ["ISO8601", *(day + time for day in _DAYS for time in _TIMES)]


class Quantity(NamedTuple):
    """A column's numbers, perhaps still as text, and how they were written."""

    cells: Cells
    unit: str = ""
    date_form: str = ""


class Texts:
    """One column's cells, with the name and the places by which a refusal points at them."""

    def __init__(self, cells: Cells, name: str = "", locate: Locate = str) -> None:
        self._cells, self._name, self._locate = blank_among_numbers(cells), name, locate

    def as_quantity(self) -> Quantity | None:
        """Return the dates, clock times or numbers with a unit that most of the texts are.

        Many different texts that look like quantities would make useless categories, so they are
        refused if they cannot be read. A few of them, such as '1st' and '2nd', are categories.
        """
        sample = self._cells.drop_null()[:_SAMPLED_CELLS]
        with suppress(pa.ArrowInvalid):
            sample.cast("float64")
            return None  # plain numbers, for which the patterns would take far longer

        def mostly(pattern: str) -> bool:
            return 2 * matches(sample, pattern).sum() > len(sample)

        if not mostly(r"\d"):  # plain words, and the patterns below are slow to compile
            return None
        try:
            if mostly(_LIKE_DATE):
                return self.as_days()
            if mostly(_LIKE_CLOCK):
                return self._as_hours()
            if mostly(_LIKE_NUMBER):
                return None
            if mostly(_WITH_UNIT):
                return self._without_unit()
            if mostly(_MOSTLY_DIGITS):
                raise self._refusal(f"is mostly digits, as in {sample[0]}, but not plain numbers")
        except InputError:
            if len(self._cells.drop_null().unique()) > _FEW_TEXTS and not mostly(_LIKE_ADDRESS):
                raise
        return None

    def in_unit_of(self, column: Column) -> Quantity:
        """Return the numbers of a column whose unit a model or a dictionary gives."""
        if column.unit == DATE:
            return self.as_days(column.date_form)
        if column.unit == CLOCK:
            return self._as_hours()
        found = self._without_unit() if is_text(self._cells) else Quantity(self._cells)
        if found.unit not in ("", column.unit):
            raise InputError(
                f"Column {column.name!r} is in {found.unit!r}, and the model was trained on "
                f"{column.unit!r}. Convert it."
            )
        return Quantity(found.cells, column.unit)

    def _without_unit(self) -> Quantity:
        parts = pc.extract_regex(self._cells, _WITH_UNIT)
        self.refuse_all_but(present(parts), "written like the other numbers")

        def joined(*fields: str) -> Cells:
            return pc.binary_join_element_wise(*(pc.struct_field(parts, f) for f in fields), "")

        units = sorted(filter(None, joined("before", "after").unique().to_pylist()))
        if len(units) > 1:
            raise self._refusal(f"holds numbers in several units ({listing(units, 5)})")
        return Quantity(joined("sign", "number"), "".join(units))

    def _as_hours(self) -> Quantity:
        """Read clock times, such as 8:30 or 8:30:15 PM, as hours since midnight."""
        cells = self._cells.cast("string")
        self.refuse_all_but(matches(cells, _LIKE_CLOCK), "written like the other times")
        parts = cells.to_pandas().str.extract(_LIKE_CLOCK).replace("", None)
        half = parts.pop("half").str.lower()
        clock = parts.astype(float)
        hours = clock.hours.where(half.isna(), clock.hours % 12 + 12 * (half == "p"))
        hours += clock.minutes / 60 + clock.seconds.fillna(0) / 3600
        return Quantity(pa.chunked_array([hours]), CLOCK)

    def as_days(self, usual_form: str = "") -> Quantity:
        """Read dates as days since 1970, in their `usual_form` if they all have it."""
        codes, texts = pd.factorize(self._cells.cast("string").to_pandas())
        if texts.empty:
            return Quantity(self._cells, DATE)
        forms = [form for form in _DATE_FORMATS if not _days(texts[:50], form).isna().all()]
        if usual_form and not _days(texts, usual_form).hasnans:
            forms = [usual_form]
        if not forms:
            raise self._refusal(f"holds dates such as {texts[0]!r}, whose form is not clear", _ISO)
        readings = {form: _days(texts, form) for form in forms}
        best = max(readings.values(), key=pd.Series.count)
        days = pa.chunked_array([best.reindex(codes)])
        self.refuse_all_but(present(days), "written like the other dates")
        fitting = [form for form in forms if not readings[form].hasnans]
        for form in fitting:
            for example in texts[readings[form] != best]:
                fault = f"holds dates such as {example!r}, with day or month first"
                raise self._refusal(fault, _ISO)
        return Quantity(days, DATE, fitting[0] if len(fitting) == 1 else "")

    def refuse_all_but(self, is_read: Array, expected: str) -> None:
        """Refuse the first cell that has a value and was not read, with a remedy for all such."""
        is_stray = present(self._cells) & ~is_read
        if not is_stray.any():
            return
        name, strays = self._name, self._cells.filter(is_stray).unique().to_pylist()
        remedy = f"Correct all {len(strays):,} such values, or set"
        if len(strays) <= _FEW_TEXTS:
            missing = as_typed("missing", ",".join(f"{name}={value}" for value in strays))
            remedy = f"Correct it, or set {missing} if that stands for a missing value, or"
        raise InputError(
            f"{self._locate(int(is_stray.argmax()))}, column {name!r}: {strays[0]!r} is not "
            f"{expected}. {remedy} {as_typed('categorical-columns', name)} if the column "
            "holds categories."
        )

    def _refusal(self, fault: str, form: str = "plain numbers in one unit") -> InputError:
        return InputError(
            f"Column {self._name!r} {fault}. Write it as {form}, or set "
            f"{as_typed('categorical-columns', self._name)} if it holds categories, or "
            f"{as_typed('drop-columns', self._name)}."
        )


def _days(texts: pd.Index, form: str) -> pd.Series:
    """Return dates as days since 1970, to the second; NaN where a text has another form."""
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return pd.Series((dates.as_unit("s") - _FIRST_DAY) / np.timedelta64(1, "D"))


def as_number(text: str, unit: str, usual_form: str = "") -> float | None:
    """Return the number that one text stands for in a column of this unit, if there is one."""
    if re.fullmatch(r"-?\d+(\.\d+)?", bare := text.replace(unit, "").strip()):
        return float(bare)
    if unit == DATE:
        with suppress(InputError):
            return Texts(pa.chunked_array([[text]])).as_days(usual_form).cells[0].as_py()
    return None


def as_limit(text: str, mark: str) -> float:
    """Return the number that a limit such as '> 89' counts as, or NaN if the text is no limit.

    A strict limit is passed by one step in its last digit, so that '> 89' and 89 stay apart.
    """
    if not (found := _LIMIT.fullmatch(text)):
        return np.nan
    number = as_numbers(pa.chunked_array([[found["number"]]]), mark)[0][0]
    decimals = len(found["number"].partition(mark)[2])
    return round(number + {"<": -1, ">": 1}.get(found["sign"], 0) / 10**decimals, decimals)
