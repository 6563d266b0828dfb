"""A forest as a flat model, and its outputs on binned rows. `layout.py` has its fields."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from clients.learners.trees.layout import FIELDS, GAIN, INPUT, MISSING
from clients.protocol.specs import Array, Task

_ROOM = 200 << 20


class _Known:
    """The latest sums of forests on rows, by the digests of both. It serves speed alone."""

    def __init__(self) -> None:
        self._sums: OrderedDict[bytes, Array] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def take(self, key: bytes) -> Array | None:
        with self._lock:
            if (sums := self._sums.pop(key, None)) is not None:
                self._bytes -= sums.nbytes
            return sums

    def put(self, key: bytes, sums: Array) -> None:
        with self._lock:
            self._bytes += sums.nbytes * (self._sums.setdefault(key, sums) is sums)
            while self._bytes > _ROOM:
                self._bytes -= self._sums.popitem(last=False)[1].nbytes


_known = _Known()


@dataclass(frozen=True)
class Bins:
    """Replaces each raw input by the number of its bin."""

    edges: tuple[tuple[float, ...], ...]

    def __call__(self, x: Array) -> Array:
        bins = np.empty(x.shape, np.uint8)
        for at, edges in enumerate(self.edges):
            bins[:, at] = np.searchsorted(edges, x[:, at], side="right")
        bins[np.isnan(x)] = MISSING
        return bins


def outputs_of(task: Task) -> int:
    """Two classes have one output, the log odds of the second."""
    return task.classes if task.classes > 2 else 1


def bin_counts(task: Task) -> list[int]:
    """Return how many bins each input has, the last for missing values; none without edges."""
    return [len(edges) + 2 if edges else 0 for edges in task.edges]


def as_forest(model: Array, task: Task, depth: int) -> Array:
    """Return a view of a flat model."""
    return model.reshape(-1, outputs_of(task), FIELDS, 1 << depth)


def finished(forest: Array) -> Array:
    """Return the trees that have their leaves."""
    return forest[: int(forest[:, 0, GAIN, 0].sum())]


def forest_outputs(forest: Array, bins: Array) -> Array:
    """Return [rows, outputs], adding only the last tree if the others' sum is still known.

    Either way the trees are added in their order, so no result depends on what was known.
    """
    from clients.learners.trees.loops import add_trees  # Numba is slow to import

    trees, bins = np.ascontiguousarray(finished(forest), np.float32), np.ascontiguousarray(bins)
    digest = sha256(np.array([*bins.shape, *forest.shape[1:]]).data)
    digest.update(bins.data)
    digest.update(trees[:-1].tobytes())
    before = digest.digest()
    digest.update(trees[-1:].tobytes())
    if (sums := _known.take(digest.digest())) is None:
        if (sums := _known.take(before)) is None:
            add_trees(trees[:-1], bins, sums := np.zeros((len(bins), forest.shape[1])))
        add_trees(trees[-1:], bins, sums)
    outputs: Array = sums.copy()
    _known.put(digest.digest(), sums)
    return outputs


def importances(forest: Array, inputs: int) -> Array:
    """Return by how much the splits on each input lowered the training loss."""
    nodes = finished(forest)[..., 1:]
    return np.bincount(nodes[:, :, INPUT].astype(int).ravel(), nodes[:, :, GAIN].ravel(), inputs)
