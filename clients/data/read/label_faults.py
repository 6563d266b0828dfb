"""Labels that would make the wrong classes, unless the key `classes` says which are meant."""

from difflib import SequenceMatcher

import numpy as np

from clients.data.dataset import Labels
from clients.data.read.cells import Locate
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
        others = [name for name in names if name != names[stray]]
        for usual in by_rows[place + 1 :]:
            is_rare = rows[stray] <= min(_MOST_STRAY_ROWS, rows[usual] / _RARITY)
            if _is_misspelt(names[stray], names[usual], is_rare=is_rare):
                fault = f"also occurs as {names[usual]!r}"
                break
        else:
            if not (
                len(names) == 3 and place == 0 and rows[stray] == 1 <= rows[by_rows[1]] / _RARITY
            ):
                continue
            fault = f"occurs once, beside the classes {others[0]!r} and {others[1]!r}"
        return (
            f"{locate(int(np.argmax(labels.codes == stray)))}, column {column!r}: the label "
            f"{names[stray]!r} {fault}. Correct it, or leave such rows out with "
            f"{as_typed('classes', ','.join(others))}. If it is a class of its own, list it too."
        )
    return ""


def _is_misspelt(name: str, usual: str, *, is_rare: bool) -> bool:
    if not any(map(str.isalpha, name)):
        return False
    if name.casefold().strip(_PUNCTUATION) == usual.casefold().strip(_PUNCTUATION):
        return True
    differs_in_a_number = [*filter(str.isdigit, name)] != [*filter(str.isdigit, usual)]
    likeness = SequenceMatcher(None, name.casefold(), usual.casefold()).ratio()
    return is_rare and likeness >= 0.75 and len(usual) > 3 and not differs_in_a_number
