"""What the text in a table's cells means: a number, a word, or nothing."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError

Cells: TypeAlias = pa.ChunkedArray
Locate: TypeAlias = Callable[[int], str]
"""Names a row's place in its file, for a message."""

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
MISSING_AMONG_NUMBERS = ("none", "-", "--", ".", "\u2013", "\u2014")
ERROR_CELL = r"^#[\p{Lu}/0]{2,12}[!?]$"
"""What a spreadsheet leaves where a formula fails, such as #DIV/0! or #WERT!."""
_GROUPING = {".": "[, '\u00a0\u202f]", ",": "[. '\u00a0\u202f]"}


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_GROUPING[mark]}\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def matches(cells: Cells, pattern: str) -> Array:
    """Return which cells match a regular expression."""
    found: Array = pc.fill_null(pc.match_substring_regex(cells, pattern), False).to_numpy()
    return found


def present(cells: Cells) -> Array:
    """Return which cells have a value."""
    valid: Array = pc.is_valid(cells).to_numpy()
    return valid


def blank(cells: Cells, words: Iterable[str] = MISSING) -> Cells:
    """Trim text, and make every cell that holds one of `words`, in any case, a null."""
    if not pa.types.is_string(cells.type):
        return cells
    trimmed = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(pc.utf8_lower(trimmed), pa.array([w.lower() for w in words], pa.string()))
    return pc.if_else(absent, None, trimmed) if pc.any(absent).as_py() else trimmed


def blank_among_numbers(cells: Cells) -> Cells:
    """Make a null of each text that means 'missing' only where numbers or dates are expected."""
    if not pa.types.is_string(cells.type):
        return cells
    cells = blank(cells, MISSING_AMONG_NUMBERS)
    return pc.if_else(matches(cells, ERROR_CELL), None, cells)


def plain_numbers(cells: Cells) -> Cells:
    """Convert a column of numbers that read the same in any locale, and leave any other."""
    if not pa.types.is_string(cells.type):
        return cells
    try:
        numbers = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        return cells
    # "1.234" may be a thousand and more, unless some cell shows that the point is decimal.
    sample = cells.slice(0, 1000)
    sure = matches(sample, _number_pattern(".")) & ~matches(sample, _number_pattern(","))
    return numbers if sure.any() else cells


def decimal_mark(columns: dict[str, Cells], separator_hint: bool, locate: Locate) -> str:
    """Infer the decimal mark from the cells that can be read in only one way."""
    sure: dict[str, str] = {}
    doubtful = ""
    for name, cells in columns.items():
        if not pa.types.is_string(cells.type):
            continue
        point, comma = (matches(cells, _number_pattern(mark)) for mark in ".,")
        if 2 * (point | comma).sum() <= present(cells).sum():
            continue

        def first(rows: Array, name: str = name, cells: Cells = cells) -> str:
            row = int(rows.argmax())
            return f"{cells[row].as_py()!r} ({locate(row)}, column {name!r})"

        for mark, only in ((".", point & ~comma), (",", comma & ~point)):
            if only.any():
                sure.setdefault(mark, first(only))
        if (either := point & comma & matches(cells, "[.,]" if separator_hint else ",")).any():
            doubtful = doubtful or first(either)
    if len(sure) > 1:
        raise InputError(
            f"The table has a decimal point in {sure['.']} and a decimal comma in {sure[',']}. "
            "Use one kind throughout."
        )
    if doubtful and not sure:
        raise InputError(
            f"In {doubtful} the mark may be decimal or may group thousands. Say which with "
            "decimal=point or decimal=comma."
        )
    return next(iter(sure), ".")


def as_numbers(cells: Cells, mark: str) -> tuple[Array, Array]:
    """Return the cells' values (NaN where there is none), and which cells hold other text."""
    if not pa.types.is_string(cells.type):
        values = pc.cast(cells, pa.float64(), safe=False).to_numpy()
        return values, np.zeros(len(cells), bool)
    cells = blank_among_numbers(cells)
    numeric = matches(cells, _number_pattern(mark))
    text = pc.replace_substring_regex(pc.if_else(numeric, cells, None), _GROUPING[mark], "")
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), "\u2212", "-")
    return pc.cast(text, pa.float64()).to_numpy(), present(cells) & ~numeric


def as_words(cells: Cells, *, as_written: bool = False) -> tuple[Array, list[str]]:
    """Return each cell's position (-1: missing) in a sorted list of the distinct words."""
    coded = pc.dictionary_encode(cells.combine_chunks())
    texts = pc.cast(coded.dictionary, pa.string()).to_pylist()
    words = [
        unicodedata.normalize("NFKC", text) if as_written else word_for(text) for text in texts
    ]
    kept = sorted(set(words))
    position = {word: index for index, word in enumerate(kept)}
    codes = np.array([*(position[word] for word in words), -1], np.int64)
    return codes[pc.fill_null(coded.indices, -1).to_numpy()], kept


def word_for(value: object) -> str:
    """Return a label or a name as text. 1 and 1.0 are one word, but 1.1 and 1.10 are two."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", str(value)))


def are_whole_numbers(texts: Sequence[str]) -> bool:
    """Whether these are different whole numbers, with or without zeros after a decimal mark."""
    numbers = {word for word in map(word_for, texts) if re.fullmatch(r"-?\d+", word)}
    return len(numbers) == len(texts)
