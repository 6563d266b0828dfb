"""Labels that would make the wrong classes, unless the key `classes` says which are meant."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from clients.data.dataset import Labels
from clients.data.read.cells import Locate
from clients.protocol.arrays import Array
from clients.protocol.errors import as_typed
from clients.protocol.labels import BLANK

_PUNCTUATION = " .,;:!?'\"*"
_MOST_CLASSES = 30
_MOST_STRAY_ROWS = 2
_RARITY = 20
"""A class is a slip only beside one that is this many times as common."""


def label_fault(labels: Labels, column: str, blanks: int, locate: Locate) -> str:
    """Return the refusal of a label with a stray class, or with one class and blanks; or ''."""
    names, rows = labels.names, np.bincount(labels.codes)
    if len(names) == 1 and blanks:
        return (
            f"Column {column!r} has only the class {names[0]!r}, and is blank in {blanks:,} rows. "
            f"If a blank means the other class, set {as_typed('missing', f'{column}!={BLANK}')}. "
            "If not, check label-column, or name both classes with the key classes."
        )
    if not 2 < len(names) <= _MOST_CLASSES:
        return ""
    by_rows = np.argsort(rows, kind="stable")
    for place, stray in enumerate(by_rows):
        if fault := _why_stray(names, rows, stray, by_rows[place + 1 :]):
            others = ",".join(name for name in names if name != names[stray])
            return (
                f"{locate(int(np.argmax(labels.codes == stray)))}, column {column!r}: the label "
                f"{names[stray]!r} {fault}. Correct it, or leave such rows out with "
                f"{as_typed('classes', others)}. If it is a class of its own, list it too."
            )
    return ""


def _why_stray(names: Sequence[str], rows: Array, stray: int, commoner: Array) -> str:
    """Return why a class looks like a slip beside the commoner ones, rarest first; or ''."""
    for usual in commoner:
        is_rare = rows[stray] <= min(_MOST_STRAY_ROWS, rows[usual] / _RARITY)
        if _is_misspelt(names[stray], names[usual], is_rare=is_rare):
            return f"also occurs as {names[usual]!r}"
    is_rarest_of_three = len(names) == 3 and len(commoner) == 2
    if is_rarest_of_three and rows[stray] == 1 and rows[commoner[0]] >= _RARITY:
        first, second = (names[at] for at in sorted(commoner))
        return f"occurs once, beside the classes {first!r} and {second!r}"
    return ""


def _is_misspelt(name: str, usual: str, *, is_rare: bool) -> bool:
    if not any(map(str.isalpha, name)):
        return False
    if name.casefold().strip(_PUNCTUATION) == usual.casefold().strip(_PUNCTUATION):
        return True
    differs_in_a_number = [*filter(str.isdigit, name)] != [*filter(str.isdigit, usual)]
    likeness = SequenceMatcher(None, name.casefold(), usual.casefold()).ratio()
    return is_rare and likeness >= 0.75 and len(usual) > 3 and not differs_in_a_number
