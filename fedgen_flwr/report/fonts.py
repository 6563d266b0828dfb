"""Drawing names in scripts that Matplotlib's own font lacks, such as Chinese."""

from collections.abc import Sequence
from functools import cache

from matplotlib import font_manager

_OWN_FONT = "DejaVu Sans"


def font_families(text: str) -> list[str] | None:
    """Return installed fonts that together can draw a text, or None if there are none."""
    families, missing = [], set(map(ord, text)) - {ord("\n")}
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != _OWN_FONT)
    for font in fonts:
        regular = font.style == "normal" and font.weight in (400, "normal")
        # Matplotlib's "Last Resort" font has every character, each drawn as a box.
        if regular and "Last Resort" not in font.name and missing & _characters(font.fname):
            families.append(font.name)
            missing -= _characters(font.fname)
        if not missing:
            return families or [_OWN_FONT]
    return None


def drawable(names: Sequence[str]) -> tuple[list[str], list[str], str]:
    """Return labels for names, the fonts that draw them, and a sentence for the caption.

    A name that no installed font can draw is numbered, and the caption says which it is.
    """
    numbers = {name: f"#{at}" for at, name in enumerate(dict.fromkeys(names), 1)}
    hidden = {name: number for name, number in numbers.items() if font_families(name) is None}
    labels = [hidden.get(name, name) for name in names]
    key = ", ".join(f"{number} is {name}" for name, number in hidden.items())
    caption = f" No installed font can draw some of the names: {key}." if hidden else ""
    return labels, font_families("".join(labels)) or [_OWN_FONT], caption


@cache
def _characters(file: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(file).get_charmap())
