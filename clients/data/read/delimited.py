"""Tables saved as text, with a separator between the cells."""

import csv
import io
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from clients.data.read import limits
from clients.data.read.sheets import SAMPLED_LINES, Sheet, find_header
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError
from clients.protocol.labels import fold

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLED_CHARACTERS = 1 << 22


def read_delimited(text: str, name: str, encoding: str, spec: DataSpec) -> Sheet:
    """Find the separator and the header, and read every cell as text."""
    lines = list(islice(io.StringIO(text[:_SAMPLED_CHARACTERS], newline=""), SAMPLED_LINES))
    separator = _find_separator(lines, spec)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        parsed = [(row, reader.line_num) for row in reader]
    except csv.Error:
        raise limits.long_cell(name) from None
    rows = [row for row, _ in parsed]
    limits.check_shape(name, columns=max(map(len, rows), default=0))
    names, start = find_header(rows, spec, name)
    if widths := Counter(len(row) for row in rows[start:] if len(row) > 1).most_common(1):
        while len(names) > widths[0][0] and not names[-1].strip():  # it ends in a separator
            names = names[:-1]

    lines_above = parsed[start - 1][1] if start else 0
    body = text[sum(map(len, lines[:lines_above])) :]
    if not body:
        raise InputError(f"{name} has a header and no rows. Check that it was saved whole.")
    if separator == " ":
        body, names = _with_tabs(body, name), [column for column in names if column]
    if spec.header is not False and _has_row_names(rows[start:-1], len(names)):
        names = ["", *names]
    table = _parse(body, name, len(names), "\t" if separator == " " else separator, lines_above)
    form = (
        encoding,
        f"separated by {_SEPARATORS.get(separator, 'spaces')}",
        "no header" if spec.header is False else f"header in line {lines_above}",
    )
    return Sheet(name, table.rename_columns(names), lines_above + 1, form, separator=separator)


def _has_row_names(rows: list[list[str]], width: int) -> bool:
    """Whether each row starts with a name of its own that has no header, as R writes a table."""
    rows = [row for row in rows if row]
    is_one_wider = {len(row) for row in rows} == {width + 1} and any(row[-1] for row in rows)
    return is_one_wider and len({row[0] for row in rows}) == len(rows)


def _find_separator(lines: list[str], spec: DataSpec) -> str:
    """Prefer a separator that finds the label, then one that cuts many lines alike."""
    label = fold(spec.label_column)

    def agreement(separator: str) -> tuple[bool, int, int]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=separator == " "))
        except csv.Error:  # under the wrong separator, a wide line is one overlong cell
            return False, 0, 0
        widths = Counter(len(row) for row in rows if len(row) > 1).most_common(1)
        width, count = widths[0] if widths else (0, 0)
        return any(len(row) > 1 and label in map(fold, row) for row in rows if label), count, width

    best = max(_SEPARATORS, key=agreement)
    # Names and titles have spaces too, so spaces count only where nothing else cuts the header.
    header = next((line for line in lines if line.strip()), "")
    if best not in header and agreement(" ")[:2] > agreement(best)[:2]:
        return " "
    return best


def _with_tabs(body: str, name: str) -> str:
    """Put one tab in place of each run of spaces, which pyarrow cannot take as a separator."""
    lines = (line.strip() for line in io.StringIO(body, newline=""))
    output = io.StringIO()
    try:
        rows = csv.reader(lines, delimiter=" ", skipinitialspace=True)
        csv.writer(output, delimiter="\t").writerows(rows)
    except csv.Error:
        raise limits.long_cell(name) from None
    return output.getvalue()


def _parse(body: str, name: str, width: int, separator: str, lines_above: int) -> pa.Table:
    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\x1a{separator}"):
            return "skip"
        ragged.append(row)
        return "error"

    keys = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.encode()),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,  # so that a row's number gives its line
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:  # the only other fault is a row that does not fit in a block
            raise limits.long_cell(name) from None
        raise InputError(
            f"{name}, line {lines_above + ragged[0].number}: {ragged[0].actual_columns} cells, but "
            f"the table has {width} columns. Mend or remove that line; a value that contains the "
            "separator needs quotes."
        ) from None
    if any((pc.max(pc.utf8_length(c)).as_py() or 0) > limits.LONGEST_CELL for c in table.columns):
        raise limits.long_cell(name)
    return table
