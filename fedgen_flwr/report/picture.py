"""A figure with its caption: how it is begun, and how it becomes files and a part of the page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from matplotlib import font_manager
from matplotlib.figure import Figure

from fedgen_flwr.report.console import Block, printable
from fedgen_flwr.report.drawing import add_legend
from fedgen_flwr.results.files import write_atomically

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.borderaxespad": 0,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "text.parse_math": False,  # a client may be named with a dollar sign
    "pdf.fonttype": 42,
    "figure.dpi": 170,
}
PANEL_SIZE = (3.15, 2.5)
"""In inches. The width is that of the narrowest usual column, in LaTeX's two-column article."""

_OWN_FONT = "DejaVu Sans"
_PIXELS_PER_INCH = 120
_T = TypeVar("_T")


@dataclass(frozen=True)
class Shown(Block):
    """A picture on the page, whose one line is its caption.

    Each panel has a PNG's `data` in base 64, its `width` on the page, and a `text` in its place.
    """

    panels: Sequence[dict[str, object]] = ()


class Picture:
    """Panels that share a caption, which is the title and the `rest`, and can grow.

    Make and show it under `STYLE`. Each panel is a figure with files of its own. The first one's
    are called `name`, and those of the `further` ones have their name appended.
    """

    def __init__(
        self,
        name: str,
        title: str,
        rest: str = ".",
        further: Sequence[str] = (),
        height: float = PANEL_SIZE[1],
    ) -> None:
        self.name, self.title, self.caption = name, title, title + rest
        self._files = [name, *(f"{name}-{own.replace('_', '-')}" for own in further)]
        size = PANEL_SIZE[0], height
        self.panels = [Figure(size, layout="constrained").add_subplot() for _ in self._files]

    def first(self, most: int, items: Sequence[_T], noun: str) -> Sequence[_T]:
        """Return as many items as can be drawn, and have the caption say if those are not all."""
        if len(items) > most:
            self.caption += f" Only the first {most} of {len(items)} {noun} are drawn."
        return items[:most]

    def drawable(self, names: Sequence[str], length: int = 24) -> tuple[list[str], list[str]]:
        """Return labels for users' names, and the fonts that draw them.

        A name that no installed font can draw is numbered, and the caption says which it is.
        """
        labels, fonts, key = [], {_OWN_FONT: None}, []
        for number, name in enumerate(names, 1):
            text = printable(name)[:length]
            needed = dict.fromkeys(map(_font_with, text.replace("\n", "")))
            if "" in needed:
                key.append(f"#{number} is {text}")
                text, needed = f"#{number}", {}
            labels.append(text)
            fonts |= needed
        if key:
            self.caption += f" No installed font can draw some of the names: {', '.join(key)}."
        return labels, list(fonts)

    def name_rows(self, names: Sequence[str], length: int = 24, step: int = 1) -> None:
        """Write every `step`-th name at its position on the y axes, from the top down."""
        labels, fonts = self.drawable(names[::step], length)
        for axes in self.panels:
            axes.set_yticks(range(0, len(names), step), labels, fontfamily=fonts)
            axes.set_ylim(len(names) - 0.5, -0.5)

    def show(self, folder: Path | None) -> Shown:
        """Draw each panel for the page, and write its PNG and PDF to a folder."""
        panels = []
        for axes, name in zip(self.panels, self._files, strict=True):
            add_legend(axes, axes if axes.get_legend_handles_labels()[1] else self.panels[0])
            figure = cast("Figure", axes.figure)
            image = _rendered(figure, "png")
            if folder:
                figure.set_layout_engine(None)  # the layout is settled, and slow to redo
                write_atomically(folder / f"{name}.pdf", _rendered(figure, "pdf"))
                write_atomically(folder / f"{name}.png", image)
            text = " against ".join(filter(None, (axes.get_ylabel(), axes.get_xlabel())))
            data, width = base64.b64encode(image).decode(), round(PANEL_SIZE[0] * _PIXELS_PER_INCH)
            panels.append({"data": data, "width": width, "text": text})
        title = self.caption if self.caption == f"{self.title}." else self.title
        return Shown(title, [self.caption], panels=panels)


def _rendered(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    return buffer.getvalue()


@cache
def _font_with(character: str) -> str:
    """Return an installed font that has a character, Matplotlib's own first; '' if none has."""
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != _OWN_FONT):
        regular = font.style == "normal" and font.weight in (400, "normal")
        # Matplotlib's "Last Resort" font has every character, each drawn as a box.
        if regular and "Last Resort" not in font.name and ord(character) in _characters(font.fname):
            return font.name
    return ""


@cache
def _characters(file: str) -> set[int]:
    return set(font_manager.get_font(file).get_charmap())
