"""Table files as people save them: which format is it, and which reader takes it?"""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from clients.data.dataset import Dataset
from clients.data.read import limits
from clients.data.read.columns import to_dataset
from clients.data.read.sheets import (
    Sheet,
    frame_sheet,
)
from clients.data.read.text_tables import read_text
from clients.data.read.workbooks import read_workbook
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import fold

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted workbook",
    rb"\$FL[23]": "an SPSS file",
    b"RDX|X\n\x00\x00": "an R data file",
    b"SQLite format": "an SQLite database",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB": "a MATLAB file",
    b"\x93NUMPY": "a single NumPy array",
    b"\x80[\x04\x05]": "a pickle",
    b"%PDF": "a PDF document",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!": "a RAR archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"<\?xml": "an XML document",
    b"<!DOCTYPE|<html": "a web page",
}
"""The keys of both tables are patterns for a file's first bytes."""
_SAS_ZERO = 16.0**-65
"""What pandas makes of a zero in a SAS transport file."""


def read_tables(files: list[Path], spec: DataSpec, *, folder: bool) -> Dataset:
    """Read one file, a folder of `train*` and `test*` files, or one with a file per client."""
    train, test = ([f for f in files if f.name.lower().startswith(s)] for s in ("train", "test"))
    others = [file.name for file in files if file not in train + test]
    if train and test and others:
        raise InputError(
            f"The folder has train and test files, and also {listing(others)}. "
            "Move those out, or if every file is a client, rename the train and test files."
        )
    are_splits = train and not others
    if are_splits:
        files = train + test
    sheets = [read_sheet(file, spec) for file in files]
    for sheet in sheets:
        if spec.subset and fold(sheet.title) != fold(spec.subset):
            has = f"its table in the sheet {sheet.title!r}" if sheet.title else "no sheets"
            raise InputError(f"subset={spec.subset!r}: {sheet.name} has {has}. Leave subset out.")
    if are_splits:
        return to_dataset(sheets, spec, sum(len(sheet.cells) for sheet in sheets[len(train) :]))
    if folder and not (spec.client_column or spec.site):
        clients = [Path(file.name.removesuffix(".gz")).stem for file in files]
        return to_dataset(sheets, spec, clients=clients)
    return to_dataset(sheets, spec)


def holds_images(path: Path) -> bool:
    """Whether this is a Parquet file with a column of encoded images."""
    try:
        schema = pyarrow.parquet.read_schema(path)
    except pa.ArrowException:
        return False
    return any(pa.types.is_struct(kind) and "bytes" in str(kind) for kind in schema.types)


def read_sheet(path: Path, spec: DataSpec) -> Sheet:
    """Read a table. Its first bytes tell the format: a site's file may have lost its suffix."""
    limits.check_bytes(path.name, path.stat().st_size)
    raw = path.read_bytes()
    try:
        return _read(_unpacked(raw, path.name), path.name, spec)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own, when a file is not what it seems
        raise InputError(
            f"{path.name} could not be read ({str(error)[:200]}). If it is whole, save it as CSV, "
            "Parquet or xlsx."
        ) from None


def _unpacked(raw: bytes, name: str) -> bytes:
    """Return what a compressed file or a zip of one file holds, and any other file as it is."""
    for magic, unpack in _COMPRESSIONS.items():
        if re.match(magic, raw):
            with unpack(io.BytesIO(raw)) as file:
                # Seeking stops at the end of the data, and keeps none of them.
                limits.check_bytes(name, file.seek(limits.MOST_BYTES + 1))
                file.seek(0)
                return file.read()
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
        if re.match(magic, raw):
            raise InputError(f"{name} is {kind}, which FedGen cannot read. Save it as xlsx or CSV.")
    if raw[257:262] == b"ustar":
        raise InputError(f"{name} is a tar archive. Unpack it, and name the table or the folder.")
    if raw.startswith(b"PK\x03\x04"):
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
    return read_text(raw, name, spec)


def _read_stata(raw: bytes, name: str) -> Sheet:
    """Give values their labels. A column of mostly unlabelled numbers keeps all its numbers."""
    frame = pd.read_stata(io.BytesIO(raw))
    numbers = pd.read_stata(io.BytesIO(raw), convert_categoricals=False)
    for header, column in frame.select_dtypes("category").items():
        if 2 * sum(isinstance(cell, str) for cell in column) < column.count():
            frame[header] = numbers[header]
    return frame_sheet(frame, name)


def _without_index(table: pa.Table, name: str) -> Sheet:
    index = [header for header in table.column_names if header.startswith("__index_level_")]
    return Sheet(name, table.drop_columns(index))
