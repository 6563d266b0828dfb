"""What the text in a table's cells means: a number, a word, or nothing."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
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


def is_text(cells: Cells) -> bool:
    """Whether a column holds text. Any other holds numbers."""
    return pa.types.is_string(cells.type)


def numbers_or_text(cells: Cells) -> Cells:
    """Return a column of any type as numbers, with a null for NaN, or else as text."""
    if pa.types.is_floating(cells.type):
        return pc.if_else(cells.is_nan(), None, cells)
    return cells if pa.types.is_integer(cells.type) else cells.cast("string")


def matches(cells: Cells, pattern: str) -> Array:
    """Return which cells match a regular expression."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy()


def present(cells: Cells) -> Array:
    """Return which cells have a value."""
    return cells.is_valid().to_numpy()


def blank(cells: Cells, words: Iterable[str] = MISSING) -> Cells:
    """Trim text, and make every cell that holds one of `words`, in any case, a null."""
    if not is_text(cells):
        return cells
    trimmed = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(pc.utf8_lower(trimmed), pa.array(map(str.lower, words)))
    return pc.if_else(absent, None, trimmed) if pc.any(absent).as_py() else trimmed


def blank_among_numbers(cells: Cells) -> Cells:
    """Make a null of each text that means 'missing' only where numbers or dates are expected."""
    if not is_text(cells):
        return cells
    cells = blank(cells, MISSING_AMONG_NUMBERS)
    return pc.if_else(matches(cells, ERROR_CELL), None, cells)


def decimal_mark(columns: dict[str, Cells], has_semicolons: bool, locate: Locate) -> str:
    """Infer the decimal mark of columns of text from the cells that can be read in only one way.

    Without such a cell, 1,234 is refused. So is 1.234 in a file that `has_semicolons`.
    """
    examples: dict[str, str] = {}
    for name, cells in columns.items():
        # The patterns are slow, and once a point is sure, only a comma can add anything.
        telling = "," if "." in examples else ".,"
        if not any(pc.any(pc.match_substring(cells, mark)).as_py() for mark in telling):
            continue
        point, comma = (matches(cells, _number_pattern(mark)) for mark in ".,")
        if 2 * (point | comma).sum() <= present(cells).sum():
            continue
        either = point & comma & matches(cells, "[.,]" if has_semicolons else ",")
        for mark, rows in {".": point & ~comma, ",": comma & ~point, "either": either}.items():
            if rows.any() and mark not in examples:
                row = int(rows.argmax())
                examples[mark] = f"{cells[row].as_py()!r} ({locate(row)}, column {name!r})"
    doubtful = examples.pop("either", "")
    if len(examples) > 1:
        raise InputError(
            f"The table has a decimal point in {examples['.']} and a decimal comma in "
            f"{examples[',']}. Use one kind throughout."
        )
    if doubtful and not examples:
        raise InputError(
            f"In {doubtful} the mark may be decimal or may group thousands. Say which with "
            "decimal=point or decimal=comma."
        )
    return "," if "," in examples else "."


def as_numbers(cells: Cells, mark: str) -> tuple[Array, Array]:
    """Return the cells' values (NaN where there is none), and which cells hold other text."""
    if mark == "." or not is_text(cells):
        with suppress(pa.ArrowInvalid):  # most columns need none of the slow patterns
            values = cells.cast("float64", safe=False).to_numpy()
            if not (is_text(cells) and np.isinf(values).any()):  # 'inf' is a word
                return values, np.zeros(len(cells), bool)
    cells = blank_among_numbers(cells)
    numeric = matches(cells, _number_pattern(mark))
    text = pc.replace_substring_regex(pc.if_else(numeric, cells, None), _GROUPING[mark], "")
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), "\u2212", "-")
    return text.cast("float64").to_numpy(), present(cells) & ~numeric


def as_words(cells: Cells, *, as_written: bool = False) -> tuple[Array, list[str]]:
    """Return each cell's position (-1: missing) in a sorted list of the distinct words."""
    coded = cells.combine_chunks().dictionary_encode()
    texts = coded.dictionary.cast("string").to_pylist()
    words = [
        unicodedata.normalize("NFKC", text) if as_written else word_for(text) for text in texts
    ]
    kept, codes = np.unique(np.array(words, object), return_inverse=True)
    return np.append(codes, -1)[coded.indices.fill_null(-1)], kept.tolist()


def group_names(cells: Cells) -> tuple[Array, list[str]]:
    """Return each cell's position among a column's names, which ignore letter case; -1 if empty."""
    return as_words(in_lower_case(cells))


def in_lower_case(cells: Cells) -> Cells:
    """Return text in lower case, and numbers as they are."""
    return pc.utf8_lower(cells) if is_text(cells) else cells


def word_for(value: object) -> str:
    """Return a label or a name as text. 1 and 1.0 are one word, but 1.1 and 1.10 are two."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", str(value)))


def are_whole_numbers(texts: Sequence[str]) -> bool:
    """Whether these are different whole numbers, with or without zeros after a decimal mark."""
    numbers = {word for word in map(word_for, texts) if re.fullmatch(r"-?\d+", word)}
    return len(numbers) == len(texts)
