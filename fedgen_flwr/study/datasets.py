"""PyTorch's and Hugging Face's `Dataset`s as files, with a client for each of several."""

import io
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clients.data.read import limits
from clients.data.read.arrays import AS_THEY_ARE
from clients.data.read.sheets import find_label
from clients.protocol.arrays import Arrays
from clients.protocol.data import MADE_CLIENTS
from clients.protocol.errors import InputError, listing
from clients.protocol.run import dealt_names


def is_dataset(data: object) -> bool:
    """Whether rows can be read from it by their position, as a `DataLoader` would."""
    has_rows = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return has_rows and not (isinstance(data, Sequence | Mapping) or hasattr(data, "__array__"))


def write_datasets(
    parts: Sequence[Any], label: str, buffer: io.BytesIO, *, are_clients: bool
) -> tuple[str, dict[str, str]]:
    """Write the rows of all parts. Return the file's suffix, and the keys that read it."""
    if not all(map(len, parts)):
        raise InputError("dataset has a Dataset without rows. Leave that one out.")
    names = np.array(dealt_names(len(parts)), object).repeat(list(map(len, parts)))
    # Subsets of one data set come from one split, so they are no independent clients.
    are_subsets = len({id(getattr(part, "dataset", part)) for part in parts}) < len(parts)
    keys = {"client-column": MADE_CLIENTS if are_subsets else "client"} if are_clients else {}
    if all(map(_is_a_table, parts)):
        _write_tables(parts, dict.fromkeys(keys.values(), names), buffer)
        return "parquet", keys
    arrays: dict[str, Any] = _arrays(parts, label)
    if are_clients:
        arrays["client"] = names.astype(str)
    np.savez(buffer, **arrays)
    return "npz", keys


def _is_a_table(part: Any) -> bool:
    """Whether it is Hugging Face's, with plain columns or images, and without a transform."""
    datasets: Any = sys.modules.get("datasets")
    if not (datasets and isinstance(part, datasets.Dataset)) or part.format["type"] == "custom":
        return False
    plain = datasets.Value | datasets.ClassLabel | datasets.Image
    return all(isinstance(part.features[name], plain) for name in part.format["columns"])


def _write_tables(parts: Sequence[Any], further: Arrays, buffer: io.BytesIO) -> None:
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


def _arrays(parts: Sequence[Any], label: str) -> Arrays:
    """Read every row once. A tensor keeps its values, and a picture its pixels."""
    first, _ = _input_and_label(parts[0][0], label)
    is_picture, shape = hasattr(first, "getbands"), np.shape(first)
    count, kind = sum(map(len, parts)), np.asarray(first).dtype
    limits.check_shape("The Dataset", count)
    limits.check_bytes("The Dataset", count * math.prod(shape) * min(kind.itemsize, 4))
    x, y = np.empty((count, *shape), np.float32 if kind.kind == "f" else kind), []
    for at, row in enumerate(part[index] for part in parts for index in range(len(part))):
        inputs, target = _input_and_label(row, label)
        if np.shape(inputs) != shape or x.dtype.kind not in "biuf":
            raise InputError(
                f"The Dataset's inputs are not numbers of one shape: the first has {shape}, and "
                f"row {at} has {np.shape(inputs)} of {kind}. Resize, pad or tokenize them."
            )
        x[at] = np.asarray(inputs)
        y.append(np.asarray(target))
    if is_picture:
        return {"x": x, "y": np.array(y)}
    x = np.moveaxis(x, 1, 3) if x.ndim == 4 else x  # images are stored with their channels last
    return {"x": x, "y": np.array(y), AS_THEY_ARE: np.ones(1)}


def _input_and_label(row: Any, label: str) -> tuple[Any, Any]:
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
