"""Tables saved as text: JSON, ARFF, and cells with a separator between them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pandas as pd
import pyarrow as pa
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from clients.data.read import limits
from clients.data.read.cells import blank
from clients.data.read.decoding import decode
from clients.data.read.sheets import (
    SAMPLED_LINES,
    Sheet,
    find_header,
    frame_sheet,
    refuse_long_cells,
)
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError
from clients.protocol.labels import fold

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLED_CHARACTERS = 1 << 22
_SPARE_SPACES = re.compile(r'("[^"\r\n]*")|(?<![^\r\n ])[ \t]+|[ \t]+(?![^\r\n])')
"""Spaces at a line's ends and after another space. Quoted text is matched so as to keep it."""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARFF_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_ARFF_VALUE = re.compile(rf"[,\t]\s*({_QUOTED}|[^,\t]*) *")


def read_text(raw: bytes, name: str, spec: DataSpec) -> Sheet:
    """Read a file that is none of the binary formats. How its text starts tells the format."""
    text, encoding = decode(raw, name)
    if re.match(r"""\s*(\[\s*\[\s*\[|(\[\s*)?\{\s*["}])""", text):
        return _read_json(text, name)
    if re.match(r"(?i)\s*(%.*\s+)*@relation\b", text):
        return _read_arff(text, name)
    return _read_delimited(text, name, encoding, spec)


def _read_json(text: str, name: str) -> Sheet:
    with suppress(RecursionError):
        if re.match(r"\s*\{.*\}\s*[\r\n]\s*\{", text):  # an object on each line
            frame = pd.DataFrame(map(json.loads, filter(str.strip, _lines(text))))
        else:
            frame = pd.DataFrame(json.loads(text))
        if not frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None):
            return frame_sheet(frame, name)
    raise InputError(f"{name} is nested JSON. Save it as a list of flat records, or as CSV.")


def _read_arff(text: str, name: str) -> Sheet:
    """Read the dense form. A nominal attribute becomes a column of declared categories.

    SciPy's reader fails on accents. That of scikit-learn fails on dates and on tabs, and cuts the
    fractions off a column that is declared as integer.
    """
    headers, kinds, rows = [], [], []
    for number, line in enumerate(map(str.strip, _lines(text)), 1):
        if attribute := _ARFF_ATTRIBUTE.match(line):
            headers.append(_unquoted(attribute[1]))
            kinds.append(attribute[2].lower())
        elif line and line[0] not in "%@":
            rows.append([*map(_unquoted, _ARFF_VALUE.findall(f",{line}"))])
            if line[0] == "{" or len(rows[-1]) != len(kinds):
                raise InputError(
                    f"{name}, line {number}: the row is sparse, or does not have the "
                    f"{len(kinds)} declared values. Mend it, or save the table as CSV."
                )
    limits.check_shape(name, len(rows), len(kinds))
    columns = []
    for at, kind in enumerate(kinds):
        cells = blank(pa.array([row[at] for row in rows], "string"), ("", "?"))
        if kind.startswith(("numeric", "real", "integer")):
            cells = cells.cast("float64")
        columns.append(cells.dictionary_encode() if kind.startswith("{") else cells)
    return Sheet(name, pa.table(columns, headers))


def _unquoted(value: str) -> str:
    value = value.strip()
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if re.fullmatch(_QUOTED, value) else value


def _read_delimited(text: str, name: str, encoding: str, spec: DataSpec) -> Sheet:
    """Find the separator and the header, and read every cell as text."""
    separator = _find_separator(_first_lines(text), fold(spec.label_column))
    if separator == " ":
        text = _SPARE_SPACES.sub(r"\1", text)
    lines = _first_lines(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, lines_above_row = [], [0]
    try:
        for row in reader:
            rows.append(row)
            lines_above_row.append(reader.line_num)
    except csv.Error:
        raise limits.long_cell(name) from None
    limits.check_shape(name, columns=max(map(len, rows), default=0))
    names, start = find_header(rows, spec, name)
    width = _usual_width(rows[start:])[1]
    while 0 < width < len(names) and not names[-1].strip():  # the header ends in a separator
        names = names[:-1]
    if spec.header is not False and _has_row_names(rows[start:-1], len(names)):
        names = ["", *names]

    lines_above = lines_above_row[start]
    body = text[sum(map(len, lines[:lines_above])) :]
    if not body:
        raise InputError(f"{name} has a header and no rows. Check that it was saved whole.")
    table = _parse(body, name, len(names), separator, lines_above)
    form = (
        encoding,
        f"separated by {_SEPARATORS.get(separator, 'spaces')}",
        "no header" if spec.header is False else f"header in line {lines_above}",
    )
    return Sheet(name, table.rename_columns(names), lines_above + 1, form, separator)


def _lines(text: str) -> Iterator[str]:
    """Cut at any line end. `splitlines` would cut at characters that a cell may hold, too."""
    return io.StringIO(text, newline="")


def _first_lines(text: str) -> list[str]:
    return list(islice(_lines(text[:_SAMPLED_CHARACTERS]), SAMPLED_LINES))


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return how many rows have the commonest width of two cells or more, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=widths.__getitem__, default=0)
    return widths[width], width


def _find_separator(lines: list[str], label: str) -> str:
    """Prefer a separator that finds the label, then one that cuts many lines alike.

    `csv.Sniffer` is misled by a title above the header, and by decimal commas.
    """

    def agreement(separator: str) -> tuple[bool, int, int]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=separator == " "))
        except csv.Error:  # under the wrong separator, a wide line is one overlong cell
            return False, 0, 0
        finds_label = any(len(row) > 1 and label in map(fold, row) for row in rows if label)
        return finds_label, *_usual_width(rows)

    best = max(_SEPARATORS, key=agreement)
    # Names and titles have spaces too, so spaces count only where nothing else cuts the header.
    header = next(filter(str.strip, lines), "")
    if best not in header and agreement(" ")[:2] > agreement(best)[:2]:
        return " "
    return best


def _has_row_names(rows: list[list[str]], width: int) -> bool:
    """Whether each row starts with a name of its own that has no header, as R writes a table."""
    rows = [row for row in rows if row]
    is_one_wider = {len(row) for row in rows} == {width + 1} and any(row[-1] for row in rows)
    return is_one_wider and len({row[0] for row in rows}) == len(rows)


def _parse(body: str, name: str, width: int, separator: str, lines_above: int) -> pa.Table:
    ragged: list[InvalidRow] = []

    def on_ragged(row: InvalidRow) -> str:
        if not row.text.strip(f" \t\x1a{separator}"):
            return "skip"
        ragged.append(row)
        return "error"

    keys = [str(index) for index in range(width)]
    try:
        table = read_csv(
            pa.py_buffer(body.encode()),
            ReadOptions(column_names=keys, use_threads=False, block_size=1 << 24),
            ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,  # so that a row's number gives its line
                invalid_row_handler=on_ragged,
            ),
            ConvertOptions(column_types=dict.fromkeys(keys, "string")),
        )
    except pa.ArrowInvalid:
        if not ragged:  # the only other fault is a row that does not fit in a block
            raise limits.long_cell(name) from None
        raise InputError(
            f"{name}, line {lines_above + ragged[0].number}: {ragged[0].actual_columns} cells, but "
            f"the table has {width} columns. Mend or remove that line; a value that contains the "
            "separator needs quotes."
        ) from None
    refuse_long_cells(table, name)
    return table
