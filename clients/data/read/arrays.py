"""Rows saved as NumPy arrays in an .npz file."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pyarrow as pa

from clients.data.dataset import Dataset, Labels
from clients.data.read import limits
from clients.data.read.columns import to_dataset
from clients.data.read.sheets import Sheet
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, DataSpec, Scaling
from clients.protocol.errors import InputError, Note, listing

_NAMINGS = (
    ("x", "y"),
    ("train_images", "train_labels", "test_images", "test_labels"),  # MedMNIST
    ("x_train", "y_train", "x_test", "y_test"),  # Keras
)
"""What a file may call its inputs and labels, and those of a test split."""


class StoredArrays(NamedTuple):
    """Inputs [rows, ...], labels [rows] and perhaps clients [rows]. The test split comes last."""

    x: Array
    y: Array
    client: Array | None
    test_rows: int = 0
    notes: tuple[Note, ...] = ()


def is_npz(path: Path) -> bool:
    """Whether this file holds arrays. A site's file may have lost its suffix."""
    if path.suffix or not is_zipfile(path):
        return path.suffix.lower() == ".npz"
    with ZipFile(path) as archive:
        return any(f"{names[0]}.npy" in archive.namelist() for names in _NAMINGS)


def array_names(count: int) -> list[str]:
    """Name an array's columns so that they sort in their own order."""
    return [f"x{index:0{len(str(count))}d}" for index in range(count)]


def array_sheet(x: Array, y: Array, client: Array | None) -> Sheet:
    """Return inputs [rows, columns], labels and clients as a table."""
    cells = dict(zip(array_names(x[0].size), x.reshape(len(x), -1).T, strict=True))
    cells |= {"label": y} if client is None else {"label": y, "client": client}
    return Sheet("the arrays", pa.table(cells))


def load_arrays(path: Path, *, labelled: bool = True) -> StoredArrays:
    """Return an .npz file's rows. Unless `labelled`, zeros stand in for their labels."""
    try:
        names = _checked_names(path)
        with np.load(path, allow_pickle=False) as file:
            inputs, client = [file[name] for name in names[::2]], file.get("client")
            x = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
            y = (
                np.concatenate([file[n] for n in names[1::2]])
                if labelled
                else np.zeros(x.shape[:1])
            )
            notes = (Note("The split 'val' is not used."),) if "val_images" in file else ()
    except InputError:
        raise
    except (KeyError, ValueError, BadZipFile) as error:
        raise InputError(f"{path.name}: {error}. Save the arrays 'x' and 'y' in it.") from None
    if y.shape[1:] == (1,):
        y = y[:, 0]
    if (
        x.ndim < 2
        or not x.size
        or y.shape != (len(x),)
        or (client is not None and client.shape != y.shape)
    ):
        raise InputError(
            f"The inputs have shape {x.shape} and the labels {y.shape}. Give inputs "
            "[rows, ...], and one label (and one client, if any) for each row."
        )
    return StoredArrays(x, y, client, sum(map(len, inputs[1:])), notes)


def _checked_names(path: Path) -> tuple[str, ...]:
    """Return the arrays to read. Their size is checked by their header, without expanding them."""
    with ZipFile(path) as archive:
        limits.check_bytes(path.name, sum(member.file_size for member in archive.infolist()))
        stored = [name.removesuffix(".npy") for name in archive.namelist()]
        if not (names := next((names for names in _NAMINGS if names[0] in stored), ())):
            raise InputError(
                f"{path.name} has the arrays {listing(stored)}. Save the inputs in it as 'x', and "
                "the labels as 'y'."
            )
        with archive.open(f"{names[0]}.npy") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape = np.lib.format.read_array_header_1_0(file)[0]
            else:
                shape = np.lib.format.read_array_header_2_0(file)[0]
    limits.check_shape(path.name, *shape[: 2 if len(shape) == 2 else 1])
    return names if set(names[2:]) <= set(stored) else names[:2]


def read_arrays(path: Path, spec: DataSpec) -> Dataset:
    """Read an .npz file: as a table if its rows are flat, and otherwise as images."""
    x, y, client, test_rows, notes = load_arrays(path)
    if spec.inputs == "integers" and (x.dtype.kind not in "iub" or x.min() < 0):
        raise InputError(
            f"The model takes whole numbers from 0, and x holds others ({x.dtype}). Convert it."
        )
    if x.ndim == 2 and spec.inputs == "standardised":
        owners = "" if client is None else "client"
        spec = replace(spec, label_column="label", client_column=owners)
        whole = array_sheet(x, y, client)
        splits = whole.cells.slice(0, len(x) - test_rows), whole.cells.slice(len(x) - test_rows)
        sheets = [replace(whole, cells=cells) for cells in splits if len(cells)]
        return to_dataset(sheets, spec, test_sheets=len(sheets) - 1)
    images = x[..., None] if x.ndim == 3 and spec.inputs != "integers" else x
    is_scaled = x.dtype in (np.uint8, np.uint16, np.int16)
    return Dataset(
        images if x.dtype == np.uint8 or spec.inputs == "integers" else images.astype(np.float32),
        y.astype(np.float64) if spec.classes == REGRESSION else Labels.of(y),
        None if client is None else Labels.of(client),
        scaling=None if is_scaled else Scaling(),
        test_rows=test_rows,
        notes=notes,
    )
