"""How large a table may be. Readers check sizes here before they expand anything."""

from collections.abc import Sequence

from clients.protocol.data import Column
from clients.protocol.errors import InputError, as_typed

MOST_BYTES = 4 << 30
MOST_ROWS = 20_000_000
MOST_COLUMNS = 10_000
MOST_VALUES = 2_000_000_000
MOST_CATEGORIES = 1_000
MOST_WORKBOOK_CELLS = 20_000_000
LONGEST_CELL = 131_072
"""In characters. It is the limit of Python's `csv` module."""


def check_bytes(name: str, size: int) -> None:
    """Refuse a file that is too large, or would be once it is unpacked."""
    if size > MOST_BYTES:
        raise InputError(
            f"{name} holds {size / 2**30:.1f} GiB or more, and the limit is {MOST_BYTES >> 30} "
            "GiB. Use a sample of its rows."
        )


def check_shape(name: str, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table with too many rows or columns."""
    if rows > MOST_ROWS:
        raise InputError(
            f"{name} has {rows:,} rows, and the limit is {MOST_ROWS:,}. Use a sample of them."
        )
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Save it with "
            "fewer."
        )
    if rows * columns > MOST_VALUES:
        raise InputError(
            f"{name} has {rows:,} rows of {columns:,} values, and the limit is {MOST_VALUES:,} "
            "values in all. Use a sample of its rows."
        )


def check_inputs(rows: int, columns: Sequence[Column]) -> None:
    """Refuse a table whose categories would make too many inputs."""
    for column in columns:
        if len(column.categories) > MOST_CATEGORIES:
            raise InputError(
                f"Column {column.name!r} has {len(column.categories):,} different texts, and the "
                f"limit is {MOST_CATEGORIES:,} categories. Leave it out with "
                f"{as_typed('drop-columns', column.name)}."
            )
    if (width := sum(column.value_width for column in columns)) > MOST_COLUMNS:
        raise InputError(
            f"The columns and their categories make {width:,} inputs, and the limit is "
            f"{MOST_COLUMNS:,}. Leave some out with drop-columns."
        )
    check_shape("With an input for each category, the table", rows, width)


def long_cell(name: str) -> InputError:
    """Return the refusal of a cell that is too long."""
    return InputError(
        f"{name} has a cell of more than {LONGEST_CELL:,} characters, which is the limit. Remove "
        "that cell or its column, or close the quotation mark that was left open."
    )
