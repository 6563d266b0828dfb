"""Data given in Python. They are stored as a file, which every engine and a resume can read."""

import io
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from clients.data.files import frame_sheet
from clients.protocol.errors import InputError
from fedgen_flwr.results.files import write_atomically


def store(data: Any, folder: Path) -> dict[str, str]:
    """Store a DataFrame, arrays (x, y[, clients]) or a FederatedDataset; return its keys."""
    buffer, suffix, keys = io.BytesIO(), "parquet", {}
    if isinstance(data, pd.DataFrame):
        pyarrow.parquet.write_table(frame_sheet(data, "").cells, buffer)
    elif isinstance(data, tuple) and len(data) in (2, 3):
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
            return store(x.assign(**extra), folder) | {f"{name}-column": name for name in extra}
        arrays = {"x": np.asarray(x), "y": extra.pop("label"), **extra}
        plain: dict[str, Any] = {
            k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()
        }
        np.savez(buffer, **plain)
        suffix = "npz"
    elif hasattr(data, "load_partition"):
        keys = _write_partitions(data, buffer)
    else:
        raise InputError(
            f"dataset is a {type(data).__name__}. Give a name, a path, a DataFrame, a tuple (x, y) "
            "or (x, y, clients), or a FederatedDataset."
        )
    content = buffer.getvalue()
    path = folder / f"{sha256(content).hexdigest()[:16]}.{suffix}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            write_atomically(path, content)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written to ({error.strerror}). Choose another output-dir."
        ) from None
    return {"dataset": str(path), **keys}


def _write_partitions(federated: Any, buffer: io.BytesIO) -> dict[str, str]:
    """Make each partition a named client."""
    import datasets

    partitioners = federated.partitioners
    split = "train" if "train" in partitioners else next(iter(partitioners))
    partitioner, client = partitioners[split], "fedgen_client"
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
