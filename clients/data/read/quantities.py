"""Columns of text that hold quantities: dates, clock times, limits, and numbers with a unit."""

import re
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.read.cells import Cells, Locate, as_numbers, blank_among_numbers, matches, present
from clients.protocol.arrays import Array
from clients.protocol.data import DATE
from clients.protocol.errors import InputError, as_typed, listing

CLOCK = "time of day in hours"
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
_LIMIT = re.compile(r"(?P<sign>[<>]=?|[≤≥]|)\s*(?P<number>-?[\d.,]+)\s*(?P<plus>\+?)")
_LIKE_ADDRESS = r"^\d+\pL?,? +\p{Lu}\pL+\.? +\pL"
_MOSTLY_DIGITS = r"^[^\pL]*\d[^\pL]*[\pL%°/. ]{0,12}$"
# Years of two digits are left out: 03/04/65 does not say its century.
_DAYS = [
    *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *("%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATE_FORMATS = ["ISO8601", *(day + time for day, time in product(_DAYS, _TIMES))]


def as_quantity(cells: Cells, name: str, locate: Locate) -> tuple[Cells, str]:
    """Return a column as plain numbers and their unit, or else as it is, with no unit.

    Many different texts that look like quantities would make useless categories, so they are
    refused if they cannot be read. A few of them, such as '1st' and '2nd', are categories.
    """
    if not pa.types.is_string(cells.type):
        return cells, ""
    given = blank_among_numbers(cells)
    sample = given.drop_null().slice(0, _SAMPLED_CELLS)

    def mostly(pattern: str) -> bool:
        return bool(2 * matches(sample, pattern).sum() > len(sample))

    try:
        if mostly(_LIKE_DATE):
            return as_days(given, name, locate), DATE
        if mostly(_LIKE_CLOCK):
            return as_hours(given, name, locate), CLOCK
        if mostly(rf"^([<>]=?|[≤≥])?\s*{_NUMBER}([eE][-+]?\d+)?[.+]?$"):
            return cells, ""
        if mostly(_WITH_UNIT):
            return without_unit(given, name, locate)
        if mostly(_MOSTLY_DIGITS):
            raise _refusal(name, f"is mostly digits, as in {sample[0]}, but not plain numbers")
    except InputError:
        if pc.count_distinct(given).as_py() > _FEW_TEXTS and not mostly(_LIKE_ADDRESS):
            raise
    return cells, ""


def as_number(text: str, unit: str, usual_form: str = "") -> float | None:
    """Return the number that one text stands for in a column of this unit, if there is one."""
    if re.fullmatch(r"-?\d+(\.\d+)?", bare := text.replace(unit, "").strip()):
        return float(bare)
    if unit == DATE:
        with suppress(InputError):
            return float(as_days(pa.chunked_array([[text]]), "", str, usual_form)[0].as_py())
    return None


def without_unit(cells: Cells, name: str, locate: Locate) -> tuple[Cells, str]:
    """Return the numbers of a column, still as text, and the one unit that they have."""
    if not pa.types.is_string(cells.type):
        return cells, ""
    cells = blank_among_numbers(cells)
    parts = pc.extract_regex(cells, _WITH_UNIT)
    _refuse_stray(cells, present(parts), name, "numbers", locate)

    def joined(*fields: str) -> Cells:
        return pc.binary_join_element_wise(*(pc.struct_field(parts, f) for f in fields), "")

    units = sorted(set(pc.unique(joined("before", "after")).to_pylist()) - {None, ""})
    if len(units) > 1:
        raise _refusal(name, f"holds numbers in several units ({listing(units, 5)})")
    return joined("sign", "number"), "".join(units)


def as_hours(cells: Cells, name: str, locate: Locate) -> Cells:
    """Return a column of clock times, such as 8:30 or 8:30:15 PM, as hours since midnight."""
    cells = blank_among_numbers(pc.cast(cells, pa.string()))
    _refuse_stray(cells, matches(cells, _LIKE_CLOCK), name, "times", locate)
    parts = cells.to_pandas().str.extract(_LIKE_CLOCK).replace("", None)
    hours, half = parts["hours"].astype(float), parts["half"].str.lower()
    hours = hours.where(half.isna(), hours % 12 + 12 * (half == "p"))
    hours += parts["minutes"].astype(float) / 60 + parts["seconds"].astype(float).fillna(0) / 3600
    return pa.chunked_array([pa.array(hours, from_pandas=True)])


def as_limit(text: str, mark: str) -> float:
    """Return the number that a limit such as '> 89' counts as, or NaN if the text is no limit.

    A strict limit is passed by one step in its last digit, so that '> 89' and 89 stay apart.
    """
    found = _LIMIT.fullmatch(text)
    if not found or not (found["sign"] or found["plus"]):
        return np.nan
    number = as_numbers(pa.chunked_array([[found["number"]]]), mark)[0][0]
    decimals = len(found["number"].partition(mark)[2])
    return float(round(number + {"<": -1, ">": 1}.get(found["sign"], 0) / 10**decimals, decimals))


def _read_dates(texts: "pd.Series[str]", form: str) -> Array:
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).to_numpy("datetime64[s]")


def date_form(cells: Cells) -> str:
    """Return the form in which a column's dates are written; '' if that is not clear."""
    texts = pc.unique(blank_among_numbers(cells).drop_null()).to_pandas()
    likely = [form for form in _DATE_FORMATS if not np.isnat(_read_dates(texts[:1], form)).any()]
    forms = [form for form in likely if not np.isnat(_read_dates(texts, form)).any()]
    return forms[0] if len(forms) == 1 else ""


def as_days(cells: Cells, name: str, locate: Locate, usual_form: str = "") -> Cells:
    """Return a column of dates as days since 1970, in their `usual_form` if they all have it."""
    coded = pc.dictionary_encode(pc.cast(cells, pa.string()).combine_chunks())
    texts = coded.dictionary.to_pandas()
    codes = pc.fill_null(coded.indices, -1).to_numpy()
    forms = [form for form in _DATE_FORMATS if not np.isnat(_read_dates(texts[:50], form)).all()]
    if usual_form and not np.isnat(_read_dates(texts, usual_form)).any():
        forms = [usual_form]
    readings = sorted((_read_dates(texts, f) for f in forms), key=lambda days: np.isnat(days).sum())
    if not len(texts):
        return pa.chunked_array([np.full(len(codes), np.nan)])
    if not readings:
        raise _refusal(name, f"holds dates such as {texts[0]!r}, whose form is not clear", DATE)
    days = np.append((readings[0] - np.datetime64(0, "s")) / np.timedelta64(1, "D"), np.nan)[codes]
    _refuse_stray(cells, ~np.isnan(days), name, "dates", locate)
    for other in readings[1:]:
        if not np.isnat(other).any() and (differs := other != readings[0]).any():
            example = texts[differs.argmax()]
            raise _refusal(name, f"holds dates such as {example!r}, with day or month first", DATE)
    return pa.chunked_array([pa.array(days, from_pandas=True)])


def _refuse_stray(cells: Cells, was_read: Array, name: str, kind: str, locate: Locate) -> None:
    if (stray := present(cells) & ~was_read).any():
        row = int(stray.argmax())
        value = cells[row].as_py()
        raise InputError(
            f"{locate(row)}, column {name!r}: {value!r} is not written like the other {kind}. "
            + remedy_for_cells(name, cells.filter(stray))
        )


def remedy_for_cells(name: str, strays: Cells) -> str:
    """Say what can be done about all the cells that do not fit their column."""
    values = pc.unique(strays).to_pylist()
    as_categories = f"{as_typed('categorical-columns', name)} if the column holds categories."
    if len(values) > _FEW_TEXTS:
        return f"Correct all {len(values):,} such values, or set {as_categories}"
    missing = as_typed("missing", ",".join(f"{name}={value}" for value in values))
    return f"Correct it, or set {missing} if that stands for a missing value, or {as_categories}"


def _refusal(name: str, fault: str, unit: str = "") -> InputError:
    form = "dates like 2021-03-14" if unit == DATE else "plain numbers in one unit"
    return InputError(
        f"Column {name!r} {fault}. Write it as {form}, or set "
        f"{as_typed('categorical-columns', name)} if it holds categories, or "
        f"{as_typed('drop-columns', name)}."
    )
