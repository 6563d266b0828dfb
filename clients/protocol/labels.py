"""What the names of classes mean: which spellings are one class, and which class is positive."""

import re
from collections.abc import Collection, Mapping

from clients.protocol.errors import InputError, as_typed, listing

_SPELLINGS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
"""Ways to write no and yes."""
_PAIRS = (
    *_SPELLINGS,
    ("-1", "1"), ("-1", "+1"), ("-", "+"), ("negative", "positive"), ("neg", "pos"),
    ("absent", "present"), ("absence", "presence"), ("normal", "abnormal"), ("benign", "malignant"),
    ("b", "m"), ("healthy", "ill"), ("healthy", "sick"), ("healthy", "diseased"),
    ("control", "case"), ("alive", "dead"), ("alive", "died"), ("survived", "died"),
    ("nein", "ja"), ("non", "oui"), ("no", "si"), ("no", "sí"),
)  # fmt: skip


def _affirms(name: str, other: str) -> bool:
    name, other = name.casefold(), other.casefold()
    negated = re.fullmatch(rf"(no|not|non)[-_ ]?{re.escape(name)}", other)
    return (other, name) in _PAIRS or bool(negated)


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
