"""PyTorch's and Hugging Face's `Dataset`s as files, with a client for each of several."""

import math
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from clients.data.images import require_disk
from clients.data.read import limits
from clients.data.read.arrays import AS_THEY_ARE, DRAWN_ONCE
from clients.data.read.sheets import find_label
from clients.protocol.arrays import Arrays
from clients.protocol.data import MADE_CLIENTS
from clients.protocol.errors import InputError, listing
from clients.protocol.run import dealt_names
from clients.protocol.seeds import seeded_globals

_PROBED_ROWS = 16


def is_dataset(data: object) -> bool:
    """Whether rows can be read from it by their position, as a `DataLoader` would."""
    has_rows = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return has_rows and not (isinstance(data, Sequence | Mapping) or hasattr(data, "__array__"))


def datasets_in(data: Any) -> dict[str, Any]:
    """Return the Datasets in a Dataset, a list or a dict, by their clients' names; or nothing."""
    if type(data) is dict and "train" not in data:
        named = {str(name): part for name, part in data.items()}
    else:
        parts = data if isinstance(data, list) else [data]
        named = dict(zip(dealt_names(len(parts)), parts, strict=True))
    return named if all(map(is_dataset, named.values())) else {}


def write_datasets(data: Any, label: str, buffer: IO[bytes]) -> tuple[str, dict[str, str]]:
    """Write the rows of what `datasets_in` takes. Return the file's suffix, and its keys."""
    named = datasets_in(data)
    parts = list(named.values())
    if not all(map(len, parts)):
        raise InputError("dataset has a Dataset without rows. Leave that one out.")
    if len(set(chain(*map(_numberings, parts)))) > 1:
        raise InputError(
            "The Datasets number their classes differently, so one label would mean two classes. "
            "Give all the same class_to_idx."
        )
    keys, clients = {}, np.array(list(named), object).repeat(list(map(len, parts)))
    if not is_dataset(data):
        # Parts that are only numbered mostly come from one split, and are then not independent.
        keys["client-column"] = MADE_CLIENTS if isinstance(data, list) else "client"
    if all(map(_is_a_table, parts)):
        _write_tables(parts, dict.fromkeys(keys.values(), clients), buffer)
        return "parquet", keys
    with ZipFile(buffer, "w") as archive:  # as `np.savez` would, but a row at a time
        with archive.open("x.npy", "w", force_zip64=True) as file:
            arrays = _write_inputs(parts, label, file, Path(buffer.name).parent)
        if keys:
            arrays["client"] = clients.astype(str)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return "npz", keys


def _numberings(part: Any) -> Iterator[str]:
    """Yield how each of torchvision's data sets in a Subset or a ConcatDataset numbers classes."""
    if hasattr(part, "class_to_idx"):
        yield repr(part.class_to_idx)
    if hasattr(part, "dataset"):
        yield from _numberings(part.dataset)
    for inner in getattr(part, "datasets", ()):
        yield from _numberings(inner)


def _is_a_table(part: Any) -> bool:
    """Whether it is Hugging Face's, with plain columns or images, and without a transform."""
    datasets: Any = sys.modules.get("datasets")
    if not (datasets and isinstance(part, datasets.Dataset)) or part.format["type"] == "custom":
        return False
    plain = datasets.Value | datasets.ClassLabel | datasets.Image
    return all(isinstance(part.features[name], plain) for name in part.format["columns"])


def _write_tables(parts: Sequence[Any], further: Arrays, buffer: IO[bytes]) -> None:
    import datasets

    shown = [part.with_format(None).select_columns(part.format["columns"]) for part in parts]
    try:
        whole = datasets.concatenate_datasets(shown)
        for name, values in further.items():
            whole = whole.add_column(name, values)
    except ValueError as error:
        raise InputError(
            f"The Datasets cannot be joined ({error}). Give all the same columns, and none that is "
            "named 'client'."
        ) from None
    whole.to_parquet(buffer)


def _write_inputs(parts: Sequence[Any], label: str, file: IO[bytes], folder: Path) -> Arrays:
    """Write the inputs as an .npy file in `folder`, and return the other arrays.

    A tensor keeps its values, and a picture its pixels. Images are stored with their channels last.
    """
    first, _ = _read(parts[0], 0, label, seed=0)
    is_picture, shape = hasattr(first, "getbands"), np.shape(first)
    count, kind = sum(map(len, parts)), np.asarray(first).dtype
    stored = np.dtype(np.float32) if kind.kind == "f" else kind
    axes = (1, 2, 0) if len(shape) == 3 and not is_picture else tuple(range(len(shape)))
    limits.check_shape("The Dataset", count)
    size = count * math.prod(shape) * stored.itemsize
    if len(shape) < 2:
        limits.check_bytes("The Dataset", size)
    require_disk(size, folder, "The Dataset")
    header = {
        "descr": stored.str,
        "fortran_order": False,
        "shape": (count, *(shape[at] for at in axes)),
    }
    np.lib.format.write_array_header_1_0(file, header)
    are_random, y = [_is_random(part, label) for part in parts], []
    rows = chain(*map(partial(_rows, label=label), parts, are_random))
    for at, (inputs, target) in enumerate(rows):
        if np.shape(inputs) != shape or stored.kind not in "biuf":
            raise InputError(
                f"The Dataset's inputs are not numbers of one shape: the first has {shape}, and "
                f"row {at} has {np.shape(inputs)} of {kind}. Resize, pad or tokenize them."
            )
        file.write(np.asarray(inputs).astype(stored).transpose(axes).tobytes())
        y.append(np.asarray(target))
    arrays = {"y": np.array(y)}
    if any(are_random):
        arrays[DRAWN_ONCE] = np.ones(1)
    if not is_picture:
        arrays[AS_THEY_ARE] = np.ones(1)
    return arrays


def _rows(part: Any, is_random: bool, label: str) -> Iterator[tuple[Any, Any]]:
    """Yield each input and label. A random transform gets a seed that follows from the row.

    So copies of a row stay copies, which FedGen finds, and the same Dataset gives the same file.
    """
    for at in range(len(part)):
        row = _read(part, at, label, seed=0)
        yield _read(part, at, label, seed=_hash(row)) if is_random else row


def _is_random(part: Any, label: str) -> bool:
    probed = np.linspace(0, len(part) - 1, _PROBED_ROWS).astype(int).tolist()
    first, again, other = (
        [_hash(_read(part, at, label, seed + number)) for number, at in enumerate(probed)]
        for seed in (0, 0, _PROBED_ROWS)
    )
    if first != again:
        raise InputError(
            "The Dataset's rows change from one read to the next, whatever the seed, so FedGen "
            "could not tell copies of a row. Give it without its random transform."
        )
    return first != other


def _hash(row: tuple[Any, Any]) -> int:
    return zlib.crc32(b"".join(np.asarray(part).tobytes() for part in row))


def _read(part: Any, at: int, label: str, seed: int) -> tuple[Any, Any]:
    """Return a row's input and its label."""
    with seeded_globals(seed):
        row = part[at]
    if isinstance(row, Mapping):
        label = find_label(list(row), label)
        inputs = [name for name in row if name != label and np.ndim(row[name])]
        if len(inputs) == 1:
            return row[inputs[0]], row[label]
    elif isinstance(row, tuple | list) and len(row) == 2:
        return row[0], row[1]
    has = f"has {listing(row)}" if isinstance(row, Mapping) else "is no pair"
    raise InputError(
        f"A row of the Dataset {has}. A model takes one tensor, so let each row be a pair "
        "(input, label), or a dict with one array beside its label."
    )
