"""A figure with its caption: how it is begun, and how it becomes files and a part of the page."""

import base64
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from fedgen_flwr.report.console import Block, printable
from fedgen_flwr.results.files import write_atomically

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.borderaxespad": 0,
    "text.parse_math": False,  # a client may be named with a dollar sign
    "pdf.fonttype": 42,
    "figure.dpi": 170,
}
_OWN_FONT = "DejaVu Sans"
_PIXELS_PER_INCH = 110
_MARGIN = 4
_T = TypeVar("_T")


@dataclass(frozen=True)
class Shown(Block):
    """A picture on the page, whose one line is its caption.

    Each panel has a PNG's `data` in base 64, its `width` on the page, and a `text` in its place.
    They are separate images, so that on a phone they stand one above the other.
    """

    panels: Sequence[dict[str, object]] = ()


class Picture:
    """A figure of panels. Its `caption` is the title and the `rest`, and can grow.

    Make and show it under `STYLE`. `name` is that of its files.
    """

    def __init__(
        self,
        name: str,
        title: str,
        rest: str = ".",
        panels: int = 1,
        size: tuple[float, float] | None = None,
        columns: int = 3,
    ) -> None:
        self.name, self.title, self.caption = name, title, title + rest
        rows, columns = math.ceil(panels / columns), min(panels, columns)
        self.figure = Figure(size or (3.1 * max(columns, 1.4), 2.6 * rows), layout="constrained")
        self.panels = [self.figure.add_subplot(rows, columns, at + 1) for at in range(panels)]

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
        """Write every `step`-th name at its position on the last panel's y axis."""
        labels, fonts = self.drawable(names[::step], length)
        self.panels[-1].set_yticks(range(0, len(names), step), labels, fontfamily=fonts)

    def show(self, folder: Path | None) -> Shown:
        """Draw the figure once for the page and its PNG file; write that and a PDF to a folder."""
        self._add_legends()
        figure, canvas = self.figure, FigureCanvasAgg(self.figure)
        canvas.draw()
        figure.set_layout_engine(None)  # the layout is settled, and slow to redo
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        if folder:
            buffer = io.BytesIO()
            figure.savefig(buffer, format="pdf")
            write_atomically(folder / f"{self.name}.pdf", buffer.getvalue())
            write_atomically(folder / f"{self.name}.png", _png(image))
        parts = [(image, self.caption)]
        if len(self.panels) > 1:
            parts = [_cut_out(axes, image) for axes in self.panels]
        panels = [
            {
                "data": base64.b64encode(_png(part)).decode(),
                "width": round(part.width * _PIXELS_PER_INCH / figure.dpi),
                "text": text,
            }
            for part, text in parts
        ]
        return Shown(
            self.caption if self.caption == f"{self.title}." else self.title,
            [self.caption],
            panels=panels,
        )

    def _add_legends(self) -> None:
        """Name the first panel's lines above each panel, since a page shows the panels apart."""
        handles, names = self.panels[0].get_legend_handles_labels()
        if not names:
            return
        short = [re.sub(r"[\w.]+:(?=\w)", "", name) for name in names]  # of module:factory
        names = short if len(set(short)) == len(names) else names
        columns = 2 if max(map(len, names)) < 15 else 1
        for axes in self.panels:
            if not axes.get_title():
                axes.legend(handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns)
        growth = 1 + 0.07 * math.ceil(len(names) / columns)
        self.figure.set_figheight(growth * self.figure.get_figheight())


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=3, dpi=(STYLE["figure.dpi"],) * 2)
    return buffer.getvalue()


def _cut_out(axes: Axes, image: Image.Image) -> tuple[Image.Image, str]:
    """Return a panel's part of its figure's image, and what it draws against what."""
    box = axes.get_tightbbox()
    assert box
    left, bottom, right, top = np.clip(box.padded(_MARGIN).extents, 0, 2 * image.size)
    text = " against ".join(filter(None, (axes.get_ylabel().replace("\n", " "), axes.get_xlabel())))
    return image.crop((left, image.height - top, right, image.height - bottom)), text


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
