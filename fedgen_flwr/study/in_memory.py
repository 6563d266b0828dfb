"""Data given in Python. They are stored as a file, which every engine and a resume can read."""

import copy
import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow.parquet
import safetensors.numpy

from clients.data.dataset import Dataset, Labels
from clients.data.read.sheets import frame_sheet
from clients.data.split import partitioners
from clients.protocol.arrays import Array, Arrays
from clients.protocol.data import MADE_CLIENTS, DataSpec
from clients.protocol.errors import InputError, listing
from fedgen_flwr.study.datasets import datasets_in, write_datasets

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def store(data: Any, folder: Path, label: str = "") -> dict[str, str]:
    """Store what the key `dataset` was given, and return the keys that read it."""
    with _draft_in(folder) as draft:
        suffix, keys = _write(data, label, draft)
        return {"dataset": _kept(draft, suffix), **keys}


def _write(data: Any, label: str, buffer: IO[bytes]) -> tuple[str, dict[str, str]]:
    """Return the suffix of what was written, and the keys that read it."""
    if isinstance(data, pd.DataFrame):
        pyarrow.parquet.write_table(frame_sheet(data, "").cells, buffer)
        return "parquet", {}
    if isinstance(data, tuple) and len(data) in (2, 3):
        if len({len(part) for part in data}) > 1:
            raise InputError(
                f"dataset has parts of {[len(part) for part in data]} rows. Make them equal."
            )
        x, *rest = data
        extra = dict(zip(("label", "client"), map(np.asarray, rest), strict=False))
        if isinstance(x, pd.DataFrame):
            if taken := [name for name in extra if name in x]:
                raise InputError(
                    f"The inputs have a column {taken[0]!r}. Rename it, or give one DataFrame."
                )
            _write(x.assign(**extra), label, buffer)
            return "parquet", {f"{name}-column": name for name in extra}
        arrays = {"x": np.asarray(x), "y": extra.pop("label"), **extra}
        plain: dict[str, Any] = {
            k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()
        }
        np.savez(buffer, **plain)
        return "npz", {}
    if hasattr(data, "load_partition"):
        return "parquet", _write_partitions(data, buffer)
    if datasets_in(data):
        return write_datasets(data, label, buffer)
    raise InputError(
        f"dataset is a {type(data).__name__}. Give a name, a path, a DataFrame, a tuple (x, y) "
        "or (x, y, clients), a FederatedDataset, a Dataset that has a length, or a list or a "
        "dict of Datasets. Of a DataLoader give its dataset, and of a DatasetDict one split."
    )


def store_partition(
    partitioner: Any, data: Dataset, spec: DataSpec, folder: Path
) -> dict[str, Any]:
    """Let a flwr-datasets `Partitioner` divide the training split, and store whose each row is."""
    import datasets

    rows = len(data.x) - data.test_rows
    columns = {column.name: data.x[:, at] for at, column in enumerate(data.columns)}
    for column in (column for column in data.columns if column.categories):
        codes = np.nan_to_num(columns[column.name], nan=-1).astype(int)
        columns[column.name] = np.array([*column.categories, ""])[codes]
    columns |= dict.fromkeys(("label", spec.label_column or "label"), _values(data.y))
    if data.owners:
        columns[spec.client_column or "writer_id"] = _values(data.owners)
    columns[partitioners.ROW] = np.arange(rows)
    partitioner = copy.deepcopy(partitioner)  # it takes a data set only once
    try:
        partitioner.dataset = datasets.Dataset.from_dict({k: v[:rows] for k, v in columns.items()})
        parts = partitioners.parts_of(partitioner)
    except (ValueError, KeyError) as error:
        raise InputError(
            f"The {type(partitioner).__name__} failed ({error}). Give one that has no data set "
            f"yet; it gets the columns {listing([*columns][:-1])}."
        ) from None
    members = np.concatenate(parts)
    if len(np.unique(members)) < len(members):
        raise InputError(
            f"The {type(partitioner).__name__} gives a row to several clients, so that one could "
            "train on what another holds out. Use one whose partitions are disjoint."
        )
    numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    buffer = io.BytesIO()
    np.save(buffer, np.array([numbers, members]))
    return {"partition": store_file(buffer.getvalue(), "partition.npy", folder), "K": len(parts)}


def store_weights(tensors: Arrays, folder: Path) -> str:
    """Store a first model for the key `init`."""
    plain = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return store_file(safetensors.numpy.save(plain), "safetensors", folder)


def _values(column: Labels | Array) -> Array:
    if not isinstance(column, Labels):
        return column
    names = np.array(column.names)
    return (names.astype(int) if np.char.isdigit(names).all() else names)[column.codes]


def store_file(content: bytes, suffix: str, folder: Path) -> str:
    """Store bytes under their hash, and return the file's path."""
    with _draft_in(folder) as draft:
        draft.write(content)
        return _kept(draft, suffix)


@contextmanager
def _draft_in(folder: Path) -> Iterator[io.BufferedRandom]:
    """Yield a new file, which is deleted unless `_kept` takes it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch, Path(scratch, "draft").open("w+b") as draft:
            yield draft
    except OSError as error:
        if os.access(folder, os.W_OK) and folder.is_dir() and error.errno not in _NO_ROOM:
            raise  # a Dataset could not read a file of its own
        raise InputError(
            f"{folder} cannot be written to ({error.strerror}). Choose another output-dir."
        ) from None


def _kept(draft: io.BufferedRandom, suffix: str) -> str:
    draft.seek(0)
    name = f"{file_digest(draft, 'sha256').hexdigest()[:16]}.{suffix}"
    os.fsync(draft.fileno())
    draft.close()
    if not (path := Path(draft.name).parents[1] / name).exists():
        Path(draft.name).replace(path)
    return str(path)


def _write_partitions(federated: Any, buffer: IO[bytes]) -> dict[str, str]:
    """Make each partition a named client."""
    import datasets

    by_split = federated.partitioners
    split = "train" if "train" in by_split else next(iter(by_split))
    partitioner, client = by_split[split], MADE_CLIENTS
    parts = [federated.load_partition(index, split) for index in range(partitioner.num_partitions)]
    if hasattr(partitioner, "partition_id_to_natural_id"):
        # Its column names the clients and must not become an input. No public attribute has it.
        client = partitioner._partition_by
    else:
        parts = [
            p.add_column(client, [f"partition-{at:05d}"] * len(p)) for at, p in enumerate(parts)
        ]
    datasets.concatenate_datasets(parts).to_parquet(buffer)
    return {"client-column": client}
