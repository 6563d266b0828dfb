"""Writing a file so that it is either whole or not there."""

import os
from pathlib import Path

import pandas as pd

_FORMULA = r"^[=+\-@\t\r\n]"
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that neither a crash nor a full disk leaves half of it."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV, with an apostrophe before any text that a spreadsheet would run."""
    header = _defuse(table.columns.to_series()).tolist()
    # A cell is quoted only for the characters of the line end, so both must be in that.
    pieces = (
        table.apply(_defuse).to_csv(index=False, header=header, lineterminator="\r\n").split('"')
    )
    pieces[::2] = [unquoted.replace("\r\n", "\n") for unquoted in pieces[::2]]
    return '"'.join(pieces)


def _defuse(column: "pd.Series[str]") -> "pd.Series[str]":
    if pd.api.types.infer_dtype(column) != "string" or not column.str.contains(_FORMULA).any():
        return column
    risky = column.str.contains(_FORMULA, na=False) & ~column.str.fullmatch(_NUMBER, na=False)
    return column.mask(risky, "'" + column[risky])
