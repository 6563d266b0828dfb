"""Cutting another app's rows into shards, in whatever holds them. Keep its imports light."""

import sys
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError

_PROBED_ROWS = 16


def positions_in(shards: Sequence[int], count: int, rows: int) -> Array:
    """Return the positions in some of `count` shards of so many rows.

    The rows are shuffled first, in the same way each time, since they may be sorted by label.
    """
    if rows < count:
        raise InputError(f"its {rows} training rows do not make {count} shards. Run fewer rounds.")
    # NumPy promises that this older generator never changes, so server and clients agree.
    order = np.random.RandomState(rows).permutation(rows)
    parts = [order[shard * rows // count : (shard + 1) * rows // count] for shard in shards]
    return np.sort(np.concatenate(parts))


def count_rows(data: Any) -> int:
    """Return how many rows a loader, a data set, an array or a tuple of arrays has."""
    rows = _unloaded(data)
    parts = rows if isinstance(rows, tuple) else (rows,)
    can_be_cut = all(hasattr(part, "__len__") and hasattr(part, "__getitem__") for part in parts)
    if not can_be_cut or isinstance(rows, Mapping) or len(set(map(len, parts))) != 1:
        raise InputError(
            f"a {type(rows).__name__} cannot be cut. Give rows_to_train a DataLoader, a Dataset "
            "that has a length, an array, or a tuple of arrays of one length."
        )
    return len(parts[0])


def take(data: Any, positions: Array, *, for_scoring: bool = False) -> Any:
    """Return the same kind of thing, with only the rows at these positions."""
    if _is_a_loader(data):
        return _loader_like(data, take(data.dataset, positions), for_scoring=for_scoring)
    if isinstance(data, tuple):
        return tuple(take(part, positions) for part in data)
    if isinstance(data, list):
        return [data[at] for at in positions]
    if hasattr(data, "shard"):  # Hugging Face's, which keeps its transform
        return data.select(positions)
    if hasattr(data, "shape"):
        return getattr(data, "iloc", data)[positions]
    from torch.utils.data import Subset

    return Subset(data, positions.tolist())


def _is_a_loader(data: object) -> bool:
    loading = sys.modules.get("torch.utils.data")
    return bool(loading and isinstance(data, loading.DataLoader))


def _unloaded(data: Any) -> Any:
    return data.dataset if _is_a_loader(data) else data


def _loader_like(loader: Any, rows: Any, *, for_scoring: bool) -> Any:
    from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

    shuffles = type(loader.sampler) is RandomSampler and not loader.sampler.replacement
    is_plain = shuffles or type(loader.sampler) is SequentialSampler
    if not (is_plain and loader.batch_size and len(loader.sampler) == len(loader.dataset)):
        raise InputError(
            "its DataLoader has a sampler of its own, which knows nothing of shards. Cut the data "
            "set with rows_to_train, and build the sampler from that."
        )
    if loader.drop_last and not for_scoring and len(rows) % loader.batch_size:
        raise InputError(
            f"its DataLoader would drop {len(rows) % loader.batch_size} of a shard's {len(rows)} "
            "rows, which would then count as trained. Set drop_last=False."
        )
    kept = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "generator")
    options = {name: getattr(loader, name) for name in kept}
    return DataLoader(rows, loader.batch_size, shuffles, **options)


def mark_of_order(data: Any) -> str:
    """Hash the labels of a few rows, which change if the rows come in another order.

    Inputs are left out, since they may be augmented at random.
    """
    rows, count = _unloaded(data), count_rows(data)
    probed = np.linspace(0, count - 1, _PROBED_ROWS).astype(int).tolist()
    labels = [label for at in probed for label in _labels_in(_row(rows, at))]
    return blake2b(repr([count, labels]).encode(), digest_size=8).hexdigest()


def _row(rows: Any, at: int) -> Any:
    if isinstance(rows, tuple):
        return [_row(part, at) for part in rows]
    return getattr(rows, "iloc", rows)[at]


def _labels_in(row: Any) -> list[str]:
    """Return a row's single values, and its label if that is a vector."""
    if isinstance(row, Mapping):
        fields, labels = list(row.values()), [row[name] for name in row if "label" in str(name)]
    else:
        fields = list(row) if isinstance(row, list | tuple) else [row]
        labels = fields[-1:]
    singles = [own for own in fields if np.isscalar(own) or getattr(own, "ndim", 1) == 0]
    vectors = [own.tolist() for own in labels if getattr(own, "ndim", 0) == 1]
    return list(map(str, singles + vectors))
