"""Tables in Weka's ARFF format. SciPy's reader fails on accents, and on quotes after line 1."""

import re

import pyarrow as pa

from clients.data.read import limits
from clients.data.read.sheets import Sheet
from clients.protocol.errors import InputError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_VALUE = re.compile(rf"[,\t]\s*({_QUOTED}|[^,\t]*) *")


def read_arff(text: str, name: str) -> Sheet:
    """Read the dense form. A nominal attribute becomes a column of declared categories."""
    kinds: list[tuple[str, str]] = []
    rows: list[list[str]] = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if attribute := _ATTRIBUTE.match(line):
            kinds.append((_unquoted(attribute[1]), attribute[2].lower()))
        elif line and line[0] not in "%@":
            rows.append([_unquoted(value) for value in _VALUE.findall(f",{line}")])
            if line[0] == "{" or len(rows[-1]) != len(kinds):
                raise InputError(
                    f"{name}, line {number}: the row is sparse, or does not have the "
                    f"{len(kinds)} declared values. Mend it, or save the table as CSV."
                )
    limits.check_shape(name, len(rows), len(kinds))
    columns = [_column([row[at] for row in rows], kind) for at, (_, kind) in enumerate(kinds)]
    return Sheet(name, pa.table(columns, names=[header for header, _ in kinds]))


def _unquoted(value: str) -> str:
    value = value.strip()
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if re.fullmatch(_QUOTED, value) else value


def _column(values: list[str], kind: str) -> pa.Array:
    cells = pa.array([None if value in ("", "?") else value for value in values], pa.string())
    if kind.startswith("{"):
        return cells.dictionary_encode()
    return cells.cast(pa.float64()) if kind.startswith(("numeric", "real", "integer")) else cells
