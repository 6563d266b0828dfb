"""Pictures as files, and as a page shows them: panel by panel, each with a text in its place."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from fedgen_flwr.report.drawing import Picture
from fedgen_flwr.results.files import write_atomically

_PIXELS_PER_INCH = 110
_MARGIN = 4


@dataclass(frozen=True)
class Panel:
    """A PNG in base 64, its width on the page, and what it shows."""

    data: str
    width: int
    text: str


@dataclass(frozen=True)
class Shown:
    """A picture on the page. On a phone its panels stand one above the other."""

    caption: str
    panels: list[Panel]


def shown(picture: Picture, folder: Path | None) -> Shown:
    """Draw a picture once for the page and its PNG file, and write that and a PDF to a folder."""
    figure = picture.figure
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_layout_engine(None)  # the layout is settled, and slow to redo
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    parts = [(image.crop(_box(axes, image)), _in_words(axes)) for axes in picture.panels]
    panels = [
        Panel(
            base64.b64encode(_png(part)).decode(),
            round(part.width * _PIXELS_PER_INCH / figure.dpi),
            text,
        )
        for part, text in parts or [(image, picture.caption)]
    ]
    if folder:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="pdf")
        write_atomically(folder / f"{picture.name}.pdf", buffer.getvalue())
        write_atomically(folder / f"{picture.name}.png", _png(image, dpi=(figure.dpi,) * 2))
    return Shown(picture.caption, panels)


def _png(image: Image.Image, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=3, **options)
    return buffer.getvalue()


def _box(axes: Axes, image: Image.Image) -> tuple[float, float, float, float]:
    box = axes.get_tightbbox()
    assert box
    left, bottom, right, top = np.clip(box.padded(_MARGIN).extents, 0, 2 * image.size)
    return left, image.height - top, right, image.height - bottom


def _in_words(axes: Axes) -> str:
    """Say what is drawn against what, and where each line begins and ends."""
    write, ranges = axes.yaxis.get_major_formatter(), []
    for line in axes.lines:
        values = np.asarray(line.get_ydata(), float)
        if len(values := values[np.isfinite(values)]) > 1 and line.get_marker() != "_":
            first, last = (
                write.format_data_short(float(f"{v:.2g}")).strip() for v in values[[0, -1]]
            )
            label = str(line.get_label())
            name = "" if label.startswith("_") else f"{label} "
            ranges.append(f"{name}from {first} to {last}")
    what = " against ".join(filter(None, (axes.get_ylabel().replace("\n", " "), axes.get_xlabel())))
    return f"{what}: {'; '.join(ranges)}" if ranges else what
