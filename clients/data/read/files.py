"""Table files as people save them: which format is it, and which reader takes it?"""

import bz2
import gzip
import io
import json
import lzma
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from clients.data.dataset import Dataset
from clients.data.read import limits
from clients.data.read.arff import read_arff
from clients.data.read.columns import to_dataset
from clients.data.read.decoding import decode
from clients.data.read.delimited import read_delimited
from clients.data.read.sheets import Sheet
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import fold

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted workbook",
    b"$FL2": "an SPSS file",
    b"$FL3": "an SPSS file",
    b"RDX": "an R data file",
    b"X\n\x00\x00": "an R data file",
    b"SQLite format": "an SQLite database",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB": "a MATLAB file",
    b"\x93NUMPY": "a single NumPy array",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"%PDF": "a PDF document",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!": "a RAR archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"<?xml": "an XML document",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
}
_SAS_ZERO = 16.0**-65
"""What pandas makes of a zero in a SAS transport file."""
_DAMAGE = (
    ValueError, KeyError, TypeError, EOFError, OSError, SyntaxError, NotImplementedError,
    StopIteration, BadZipFile, pa.ArrowException, lzma.LZMAError, zlib.error, struct.error,
)  # fmt: skip
"""What the libraries raise when a file is not what it seems."""


def read_tables(files: list[Path], spec: DataSpec, *, folder: bool) -> Dataset:
    """Read one file, a folder of `train*` and `test*` files, or one with a file per client."""

    def read(file: Path) -> Sheet:
        sheet = read_sheet(file, spec)
        if spec.subset and fold(sheet.title) != fold(spec.subset):
            has = f"its table in the sheet {sheet.title!r}" if sheet.title else "no sheets"
            raise InputError(f"subset={spec.subset!r}: {file.name} has {has}. Leave subset out.")
        return sheet

    splits = [re.match(r"train|test", file.stem.lower()) for file in files]
    tests = [file for file in files if file.stem.lower().startswith("test")]
    if folder and all(splits) and len(tests) < len(files):
        ordered = [file for file in files if file not in tests] + tests
        return to_dataset([read(file) for file in ordered], spec, len(tests))
    if folder and tests and any(file.stem.lower().startswith("train") for file in files):
        raise InputError(
            f"The folder has train and test files, and also "
            f"{listing(f.name for f, split in zip(files, splits, strict=True) if not split)}. "
            "Move those out, or if every file is a client, rename the train and test files."
        )
    sheets = [read(file) for file in files]
    if folder and not spec.client_column:
        owners = (Path(file.name.removesuffix(".gz")).stem for file in files)
        sheets = [replace(sheet, owner=owner) for sheet, owner in zip(sheets, owners, strict=True)]
    return to_dataset(sheets, spec)


def holds_images(path: Path) -> bool:
    """Whether this is a Parquet file with a column of encoded images."""
    try:
        schema = pyarrow.parquet.read_schema(path)
    except pa.ArrowException:
        return False
    return any(pa.types.is_struct(kind) and "bytes" in str(kind) for kind in schema.types)


def frame_sheet(frame: pd.DataFrame, name: str) -> Sheet:
    """Convert a DataFrame, without its index. A column of mixed objects becomes text."""
    columns = [_cells_of(column) for _, column in frame.items()]
    return Sheet(name, pa.table(columns, names=[str(header) for header in frame.columns]))


def _cells_of(column: "pd.Series[Any]") -> pa.Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        kind = column.cat.categories.inferred_type
        if kind == "integer":  # Parquet keeps only categories that are text
            column = column.cat.rename_categories(str)
        elif kind != "string":  # such as Stata's numbers, of which a few have a label
            column = column.astype(object)
    return pa.array(column.astype("string") if column.dtype == object else column, from_pandas=True)


def read_sheet(path: Path, spec: DataSpec) -> Sheet:
    """Read a table. Its first bytes tell the format: a site's file may have lost its suffix."""
    limits.check_bytes(path.name, path.stat().st_size)
    raw = path.read_bytes()
    try:
        return _read(_unpacked(raw, path.name), path.name, spec)
    except InputError:
        raise
    except RecursionError:
        raise _nested(path.name) from None
    except _DAMAGE as error:
        raise InputError(
            f"{path.name} could not be read ({str(error)[:200]}). If it is whole, save it as CSV, "
            "Parquet or xlsx."
        ) from None


def _nested(name: str) -> InputError:
    return InputError(f"{name} is nested JSON. Save it as a list of flat records, or as CSV.")


def _unpacked(raw: bytes, name: str) -> bytes:
    """Return what a compressed file or a zip of one file holds, and any other file as it is."""
    for magic, unpack in _COMPRESSIONS.items():
        if raw.startswith(magic):
            with unpack(io.BytesIO(raw)) as file:
                while file.read(1 << 24):  # measured before any of it is kept
                    limits.check_bytes(name, file.tell())
                file.seek(0)
                return bytes(file.read())
    if not raw.startswith(b"PK\x03\x04"):
        return raw
    with ZipFile(io.BytesIO(raw)) as archive:
        limits.check_bytes(name, sum(member.file_size for member in archive.infolist()))
        members = [n for n in archive.namelist() if not re.search(r"^__MACOSX|(^|/)\.|/$", n)]
        if "[Content_Types].xml" in members:
            return raw
        if "mimetype" in members:
            raise InputError(f"{name} is an OpenDocument file. Save it as xlsx or CSV.")
        if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
            raise InputError(
                f"{name} is a zip archive of {listing(members, 5)}. FedGen opens one that holds a "
                "single table and has no password. Unpack it, and name the table or the folder."
            )
        return archive.read(members[0])


def _read(raw: bytes, name: str, spec: DataSpec) -> Sheet:
    for magic, kind in _UNREAD_FORMATS.items():
        if raw.startswith(magic):
            raise InputError(f"{name} is {kind}, which FedGen cannot read. Save it as xlsx or CSV.")
    if raw[257:262] == b"ustar":
        raise InputError(f"{name} is a tar archive. Unpack it, and name the table or the folder.")
    if raw.startswith(b"PK\x03\x04"):
        from clients.data.read.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(raw, name, spec)
    if raw.startswith(b"PAR1"):
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(raw))
        limits.check_shape(name, file.metadata.num_rows, file.metadata.num_columns)
        return _without_index(file.read(), name)
    if raw.startswith(b"ARROW1"):
        return _without_index(pyarrow.feather.read_table(pa.BufferReader(raw)), name)
    if re.match(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01", raw):
        return _read_stata(raw, name)
    if raw.startswith(b"HEADER RECORD*") or raw[12:16] == b"\xc2\xea\x81\x60":
        kind = "xport" if raw.startswith(b"HEADER") else "sas7bdat"
        frame = pd.read_sas(io.BytesIO(raw), format=kind, encoding="latin-1")
        return frame_sheet(frame.replace(_SAS_ZERO, 0.0), name)
    return _read_text(*decode(raw, name), name, spec)


def _read_stata(raw: bytes, name: str) -> Sheet:
    """Give values their labels. A column of mostly unlabelled numbers keeps all its numbers."""
    frame = pd.read_stata(io.BytesIO(raw), convert_categoricals=True)
    numbers = pd.read_stata(io.BytesIO(raw), convert_categoricals=False)
    for header, column in frame.select_dtypes("category").items():
        if 2 * sum(isinstance(cell, str) for cell in column) < column.count():
            frame[header] = numbers[header]
    return frame_sheet(frame, name)


def _without_index(table: pa.Table, name: str) -> Sheet:
    index = [header for header in table.column_names if header.startswith("__index_level_")]
    return Sheet(name, table.drop_columns(index))


def _read_text(text: str, encoding: str, name: str, spec: DataSpec) -> Sheet:
    if re.match(r"\s*\[\s*\[\s*\[", text):
        raise _nested(name)
    if re.match(r"""\s*(\[\s*)?\{\s*["}]""", text):
        if re.match(r"\s*\{.*\}\s*\n\s*\{", text):  # an object on each line
            frame = pd.DataFrame(json.loads(line) for line in text.split("\n") if line.strip())
        else:
            frame = pd.DataFrame(json.loads(text))
        if frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None):
            raise _nested(name)
        return frame_sheet(frame, name)
    if re.match(r"\s*(%.*\s+)*@relation\b", text, re.IGNORECASE):
        return read_arff(text, name)
    return read_delimited(text, name, encoding, spec)
