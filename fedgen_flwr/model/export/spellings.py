"""Regular expressions for all the texts that FedGen reads as one category.

FedGen trims a cell, lowers its case and normalises it (NFKC). ONNX can do none of that, so a
pattern lists the ways back: for each stretch of a category, the characters that come to it.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

_SPACE = r"[\s\pZ\x{0b}\x{1c}-\x{1f}\x{85}]*"
_LONGEST_STRETCH = 18
"""No character decomposes into more."""


def of_category(word: str, *, merges_zeros: bool) -> str:
    """Return the pattern of the cells that are read as this category."""
    zeros = _zeros_after(word) if merges_zeros else ""
    return _SPACE + _ways(unicodedata.normalize("NFKD", word)) + zeros + _SPACE


def of_codes(words: Iterable[str]) -> str:
    """Return the pattern of the cells that hold one of these codes for a missing value."""
    forms = ("".join(map(_escaped, word)) + _zeros_after(word) for word in words)
    return f"(?i){_SPACE}({'|'.join(forms)}){_SPACE}"


def _zeros_after(word: str) -> str:
    return "([.,]00?)?" if re.fullmatch(r"-?\d+", word) else ""  # 1 and 1.0 are one word


def _escaped(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def _ways(text: str) -> str:
    """Return the pattern of a decomposed text: cut in two, or with one character across the cut."""
    if len(text) <= 1:
        return f"[{_sources().get(text, _escaped(text))}]" if text else ""
    across = {cut: _stretches_across(text, cut) for cut in range(1, len(text))}
    cut = min(across, key=lambda cut: (len(across[cut]), abs(2 * cut - len(text))))
    ways = [_ways(text[:cut]) + _ways(text[cut:])]
    for start, stop in across[cut]:
        ways.append(f"{_ways(text[:start])}[{_sources()[text[start:stop]]}]{_ways(text[stop:])}")
    return f"(?:{'|'.join(ways)})" if len(ways) > 1 else ways[0]


def _stretches_across(text: str, cut: int) -> list[tuple[int, int]]:
    return [
        (start, stop)
        for start in range(max(cut - _LONGEST_STRETCH, 0), cut)
        for stop in range(cut + 1, min(start + _LONGEST_STRETCH, len(text)) + 1)
        if text[start:stop] in _sources()
    ]


@cache
def _sources() -> dict[str, str]:
    """Return the characters, escaped, that come to each decomposed text."""
    characters = [chr(code) for code in range(1, 0x30000) if not 0xD800 <= code < 0xE000]
    lowered = pc.utf8_lower(pa.array(characters)).to_pylist()
    sources: dict[str, str] = defaultdict(str)
    for character, lower in zip(characters, lowered, strict=True):
        sources[unicodedata.normalize("NFKD", lower)] += _escaped(character)
    return dict(sources)
