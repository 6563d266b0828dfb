"""Rows that are arrays: read from an .npz file, and put in the form that a model asks for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pyarrow as pa

from clients.data import images as on_disk
from clients.data.caches import cache_directory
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


AS_THEY_ARE = "as_they_are"
"""A file with an array of this name has tensors, which get no scaling and no further axis."""
DRAWN_ONCE = "drawn_once"
_NOTES = {
    "val_images": "The split 'val' is not used.",
    DRAWN_ONCE: "The Dataset has a random transform, which was drawn once for each row. The errors "
    "are for rows that are transformed in that way.",
}
"""What to tell of a file that has an array of one of these names."""


class StoredArrays(NamedTuple):
    """Inputs [rows, ...], labels [rows] and perhaps clients [rows]. The test split comes last."""

    x: Array
    y: Array
    client: Array | None
    test_rows: int
    notes: tuple[Note, ...]
    are_tensors: bool

    def as_sheet(self) -> Sheet:
        """Return the arrays as a table, with the columns 'label' and perhaps 'client'."""
        inputs = self.x.reshape(len(self.x), -1).T
        cells = dict(zip(array_names(len(inputs)), inputs, strict=True), label=self.y)
        if self.client is not None:
            cells["client"] = self.client
        return Sheet("the arrays", pa.table(cells))


def is_npz(path: Path) -> bool:
    """Whether this file holds arrays. A site's file may have lost its suffix."""
    if path.suffix or not is_zipfile(path):
        return path.suffix.lower() == ".npz"
    with ZipFile(path) as archive:
        return any(f"{names[0]}.npy" in archive.namelist() for names in _NAMINGS)


def array_names(count: int) -> list[str]:
    """Name an array's columns so that they sort in their own order."""
    return [f"x{index:0{len(str(count))}d}" for index in range(count)]


def load_arrays(path: Path, *, labelled: bool = True, in_memory: bool = True) -> StoredArrays:
    """Return an .npz file's rows. Unless `labelled`, zeros stand in for their labels.

    Unless they must be `in_memory`, large images go to the cache one by one, and stay there.
    """
    try:
        names, shapes, are_large = _checked_names(path, in_memory=in_memory)
        with np.load(path, allow_pickle=False) as file:
            if are_large:
                x = on_disk.collected(_images(path, names[::2]), (), cache_directory(), path.name)
            else:
                inputs = [file[name] for name in names[::2]]
                x = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
            client = file.get("client")
            y: Array = np.zeros(x.shape[:1])
            if labelled:
                y = np.concatenate([file[name] for name in names[1::2]])
            are_tensors = AS_THEY_ARE in file
            notes = tuple(Note(text) for name, text in _NOTES.items() if name in file)
    except InputError:
        raise
    except (KeyError, ValueError, BadZipFile) as error:
        raise InputError(f"{path.name}: {error}. Save the arrays 'x' and 'y' in it.") from None
    if y.shape[1:] == (1,):
        y = y[:, 0]
    has_a_client_each = client is None or client.shape == y.shape
    if x.ndim < 2 or 0 in x.shape or y.shape != (len(x),) or not has_a_client_each:
        raise InputError(
            f"The inputs have shape {x.shape} and the labels {y.shape}. Give inputs "
            "[rows, ...], and one label (and one client, if any) for each row."
        )
    return StoredArrays(x, y, client, sum(shape[0] for shape in shapes[1:]), notes, are_tensors)


def _checked_names(
    path: Path, *, in_memory: bool
) -> tuple[tuple[str, ...], list[tuple[int, ...]], bool]:
    """Return the arrays to read, the inputs' shapes, and whether those are to stay on disk.

    Their size is checked by their headers, without expanding them.
    """
    with ZipFile(path) as archive:
        sizes = {one.filename.removesuffix(".npy"): one.file_size for one in archive.infolist()}
        if not (names := next((names for names in _NAMINGS if names[0] in sizes), ())):
            raise InputError(
                f"{path.name} has the arrays {listing(sizes)}. Save the inputs in it as 'x', and "
                "the labels as 'y'."
            )
        names = names if set(names[2:]) <= set(sizes) else names[:2]
        headers = [_header(archive.open(f"{name}.npy")) for name in names[::2]]
    shapes, inputs = [shape for shape, _, _ in headers], sum(sizes[name] for name in names[::2])
    can_stream = all(
        len(shape) > 2 and not by_column and kind.kind in "biuf"
        for shape, by_column, kind in headers
    )
    if are_large := can_stream and not in_memory and inputs > on_disk.MOST_BYTES_IN_MEMORY:
        on_disk.require_disk(inputs, cache_directory(), path.name)
    limits.check_bytes(path.name, sum(sizes.values()) - (inputs if are_large else 0))
    limits.check_shape(path.name, *shapes[0][: 2 if len(shapes[0]) == 2 else 1])
    return names, shapes, are_large


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an .npy file's shape, whether it is in Fortran's order, and its type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _images(path: Path, names: tuple[str, ...]) -> Iterator[Array]:
    with ZipFile(path) as archive:
        for name in names:
            with archive.open(f"{name}.npy") as file:
                (rows, *shape), _, kind = _header(file)
                for _ in range(rows):
                    yield np.frombuffer(file.read(math.prod(shape) * kind.itemsize), kind).reshape(
                        shape
                    )


def read_arrays(path: Path, spec: DataSpec) -> Dataset:
    """Read an .npz file: as a table if its rows are flat, and otherwise as images."""
    x, y, client, test_rows, notes, are_tensors = stored = load_arrays(
        path, in_memory=spec.inputs == "integers"
    )
    if spec.inputs == "integers" and (x.dtype.kind not in "iub" or x.min() < 0):
        raise InputError(
            f"The model takes whole numbers from 0, and x holds others ({x.dtype}). Convert it."
        )
    if x.ndim == 2 and spec.inputs == "standardised" and not are_tensors:
        owners = "" if client is None else "client"
        spec = replace(spec, label_column="label", client_column=owners)
        return to_dataset([stored.as_sheet()], spec, test_rows)
    is_scaled = x.dtype in (np.uint8, np.uint16, np.int16) and not are_tensors
    if spec.inputs != "integers":
        x = x.reshape((*x.shape, 1)) if x.ndim == 3 and not are_tensors else x
        x = x if x.dtype == np.uint8 else x.astype(np.float32)
    return Dataset(
        x,
        y.astype(np.float64) if spec.classes == REGRESSION else Labels.of(y),
        None if client is None else Labels.of(client),
        scaling=None if is_scaled else Scaling(),
        test_rows=test_rows,
        notes=notes,
    )


def as_asked(dataset: Dataset, spec: DataSpec) -> Dataset:
    """Return a data set with the `inputs` and the `image_size` of the spec."""
    if spec.inputs == "standardised" and not spec.image_size:
        return dataset
    if dataset.columns:
        raise InputError(
            "The model takes its inputs as they are, and a table's columns have no order. Give an "
            ".npz file with the arrays x and y, or in Python dataset=(x, y)."
        )
    dataset = replace(dataset, x=all_resized(dataset.x, spec.image_size))
    return dataset if spec.inputs == "standardised" else replace(dataset, scaling=Scaling())


def all_resized(images: Array, size: tuple[int, ...]) -> Array:
    """Return images [rows, height, width, ...] at a size, if one is given."""
    if not size or images.ndim < 3 or images.shape[1:3] == size:
        return images
    shape = len(images), *size, *images.shape[3:]
    if not isinstance(images, np.ndarray):
        return images.reshape(shape)
    if math.prod(shape) * images.itemsize > on_disk.MOST_BYTES_IN_MEMORY:
        return on_disk.collected(images, size, cache_directory(), "")
    return np.array([on_disk.resized(image, size) for image in images])
