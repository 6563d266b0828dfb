"""What names mean: which spellings are one class, and which class is positive."""

import re
import unicodedata
from collections.abc import Collection, Mapping

from clients.protocol.errors import InputError, as_typed, listing

BLANK = "blank"
"""The class of the rows without a label, where the key `missing` says that they have one."""
_SPELLINGS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
"""Ways to write no and yes."""
_PAIRS = (
    *_SPELLINGS,
    ("-1", "1"), ("-1", "+1"), ("-", "+"), ("negative", "positive"), ("neg", "pos"),
    ("absent", "present"), ("absence", "presence"), ("normal", "abnormal"), ("benign", "malignant"),
    ("b", "m"), ("healthy", "ill"), ("healthy", "sick"), ("healthy", "diseased"),
    ("control", "case"), ("good", "bad"), ("good", "poor"),
    ("alive", "dead"), ("alive", "died"), ("survived", "died"),
    ("nein", "ja"), ("non", "oui"), ("no", "si"), ("no", "sí"),
)  # fmt: skip


def fold(name: str) -> str:
    """Return the form in which headers are compared: blind to case, spaces and underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def as_spelt(name: str, known: Collection[str]) -> str:
    """Return the known class that a table's label means, whatever its letter case."""
    if name in known:
        return name
    return next((other for other in known if other.casefold() == name.casefold()), name)


def is_usual_answer(name: str) -> bool:
    """Whether a class has a name such as 'yes' or 'benign', which tells of nobody in particular."""
    return any(name.casefold() in pair for pair in _PAIRS)


def _affirms(name: str, other: str) -> bool:
    name, other = name.casefold(), other.casefold()
    negated = re.fullmatch(rf"(no|not|non)[-_ ]?{re.escape(name)}", other)
    return (other, name) in _PAIRS or bool(negated) or other == BLANK


def positive_last(rows: Mapping[str, int]) -> tuple[str, str]:
    """Order two classes, given their rows: the affirmative of a known pair last, or the rarer."""
    first, second = rows
    if _affirms(second, first):
        return first, second
    if _affirms(first, second) or rows[first] < rows[second]:
        return second, first
    return first, second


def refuse_mixed_spellings(labels: Mapping[str, Collection[str]]) -> None:
    """Refuse yes and no that are written in several ways. `labels` has each client's."""
    names = sorted({name for own in labels.values() for name in own})
    no, yes = ([n for n in names if n.casefold() in side] for side in zip(*_SPELLINGS, strict=True))
    if len(names) <= 2 or not (no and yes) or len(no + yes) < len(names):
        return
    sites = {name: [site for site, own in labels.items() if site and name in own] for name in names}
    found = (f"{name} (at {listing(own, 5)})" if own else name for name, own in sites.items())
    raise InputError(
        f"The label is spelt in several ways: {', '.join(found)}. Spell it in one way, or set "
        f"{as_typed('classes', ','.join(no) + ' vs ' + ','.join(yes))}."
    )
