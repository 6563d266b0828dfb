"""Excel workbooks.

calamine is faster than openpyxl, but rounds long identifiers and loses dates before 1900.
"""

import io
import re
from itertools import zip_longest
from typing import Any
from zipfile import ZipFile

import openpyxl
import pyarrow as pa

from clients.data.read import limits
from clients.data.read.cells import MISSING
from clients.data.read.sheets import SAMPLED_LINES, Sheet, find_header, refuse_long_cells
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError, as_typed, listing
from clients.protocol.labels import fold

Cells = list[tuple[object, ...]]
_HOLDS_CELLS = re.compile(r"worksheets/[^/]*\.xml$|sharedStrings\.xml$")
_LONGEST_PIECE = 4 << 20
_LAST_ROW, _LAST_COLUMN = 1_048_576, 16_384
"""Where an Excel sheet ends."""


def read_workbook(raw: bytes, name: str, spec: DataSpec) -> Sheet:
    """Read the sheet that `subset` names, or else the only one that has the label, or a table."""
    _refuse_huge_pieces(raw, name)
    book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
    pages = {page.title: rows for page in book.worksheets if (rows := _filled_rows(page, name))}
    tops = {
        title: [["" if cell is None else str(cell) for cell in row] for row in rows[:SAMPLED_LINES]]
        for title, rows in pages.items()
    }
    label = fold(spec.label_column)
    labelled = [
        title for title, top in tops.items() if any(label in map(fold, r) for r in top[:50])
    ]
    named = [title for title in pages if fold(title) == fold(spec.subset)]
    titles = named or (labelled if label and labelled else list(pages))
    if not titles:
        raise InputError(f"{name} is empty. Give a table with a header and rows.")
    if len(titles) > 1:
        longest = max(titles, key=lambda title: len(pages[title]))
        raise InputError(
            f"{name} has {len(titles)} sheets with a table ({listing(map(repr, titles))}). Keep "
            f"one, or in a study name it, as in {as_typed('subset', longest)}."
        )
    rows = pages[titles[0]]
    width = max(map(len, rows))
    _check_cells(name, len(rows) * width)
    top = [row + [""] * (width - len(row)) for row in tops[titles[0]]]
    names, start = find_header(top, spec, name)
    columns = [_typed(column[start:]) for column in zip_longest(*rows)]
    table = pa.table(columns, names=names)
    refuse_long_cells(table, name)
    header = "no header" if spec.header is False else f"header in row {start}"
    form = (f"sheet {titles[0]!r}", header)
    return Sheet(name, table, start + 1, form, title=titles[0])


def _refuse_huge_pieces(raw: bytes, name: str) -> None:
    """Refuse a row or a text that openpyxl, which parses each whole, would take minutes over."""
    with ZipFile(io.BytesIO(raw)) as archive:
        for member in filter(_HOLDS_CELLS.search, archive.namelist()):
            with archive.open(member) as file:
                while len(piece := file.read(_LONGEST_PIECE)) == _LONGEST_PIECE:
                    if b"row>" not in piece and b"si>" not in piece:
                        raise InputError(
                            f"{name} has a row or a cell of more than {_LONGEST_PIECE >> 20} MiB, "
                            "which is the limit. Remove it, or save the table as CSV."
                        )


def _filled_rows(page: Any, name: str) -> Cells:
    """Return a sheet's values without the empty cells, formatted or not, at its far edges."""
    page.reset_dimensions()  # some programs record wrong ones
    rows: Cells = []
    visited = 0
    for row in page.values:
        visited += len(row)
        _check_cells(name, visited)
        if len(rows) == _LAST_ROW or len(row) > _LAST_COLUMN:
            raise InputError(
                f"A sheet of {name} has a cell beyond row {_LAST_ROW:,} or column "
                f"{_LAST_COLUMN:,}, where Excel's end. Clear it, or save the table as CSV."
            )
        width = len(row)
        while width and row[width - 1] in (None, ""):
            width -= 1
        limits.check_shape(name, columns=width)
        rows.append(tuple(row[:width]))
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _check_cells(name: str, cells: int) -> None:
    if cells > limits.MOST_WORKBOOK_CELLS:
        raise InputError(
            f"A sheet of {name} spans more than {limits.MOST_WORKBOOK_CELLS:,} cells, which is the "
            "limit for a workbook. Clear any stray cells far from the table, or save it as CSV."
        )


def _typed(cells: tuple[object, ...]) -> pa.Array:
    """Keep a workbook's numbers as numbers, so that no decimal mark is ever applied to them."""
    given = [None if isinstance(c, str) and c.strip().lower() in MISSING else c for c in cells]
    kinds = set(map(type, given)) - {type(None)}
    if kinds and kinds <= {int, float}:
        return pa.array(given)
    return pa.array([None if cell is None else _text(cell) for cell in cells], pa.string())


def _text(cell: object) -> str:
    # Among text, a fourth decimal keeps 1.125 from looking like a thousand and more.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", str(cell)) if type(cell) is float else str(cell)
