"""A forest as a flat model, and its outputs on binned rows. `layout.py` has its fields."""

import math
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from clients.learners.base import outputs_of
from clients.learners.trees.layout import BITS, GAIN, INPUT, MISSING, SET
from clients.protocol.arrays import Array
from clients.protocol.model import Task

_MOST_KNOWN_BYTES = 200 << 20


class _Known:
    """The latest sums of forests on rows, by the digests of both. It serves speed alone."""

    def __init__(self) -> None:
        self._sums: OrderedDict[bytes, Array] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def take(self, key: bytes) -> Array | None:
        """Return the sums under a key, if any, and forget them, so that they may be changed."""
        with self._lock:
            if (sums := self._sums.pop(key, None)) is not None:
                self._bytes -= sums.nbytes
            return sums

    def put(self, key: bytes, sums: Array) -> None:
        with self._lock:
            if key not in self._sums:
                self._sums[key] = sums
                self._bytes += sums.nbytes
            while self._bytes > _MOST_KNOWN_BYTES:
                self._bytes -= self._sums.popitem(last=False)[1].nbytes


_known = _Known()
_shared_digests: dict[object, tuple[bytes, bytes]] = {}
"""Those of read-only forests, by their place in memory, for as long as they are there."""


class Feature(NamedTuple):
    """What a tree can split on: the raw input at `start`, or the `categories` from there on."""

    start: int
    edges: tuple[float, ...]
    categories: int = 0

    @property
    def bins(self) -> int:
        """How many bins it has, the last for missing values; none if it is not to be split on.

        The first bin of categories is for the rows that have none of them.
        """
        count = self.categories or len(self.edges)
        return count + 2 if count else 0


def features_of(task: Task) -> tuple[Feature, ...]:
    """Return a feature for each input, but only one for a column of categories."""
    features, stops, at = [], dict(task.categories), 0
    while at < len(task.edges):
        features.append(
            Feature(at, (), stops[at] - at) if at in stops else Feature(at, task.edges[at])
        )
        at = stops.get(at, at + 1)
    return tuple(features)


@dataclass(frozen=True)
class Bins:
    """Replaces raw inputs by the number of each feature's bin."""

    features: tuple[Feature, ...]

    def __call__(self, x: Array) -> Array:
        bins = np.empty((len(x), len(self.features)), np.uint16)
        for at, (start, edges, categories) in enumerate(self.features):
            if categories:
                bins[:, at] = (x[:, start : start + categories] == 1) @ np.arange(1, categories + 1)
            else:
                bins[:, at] = np.searchsorted(edges, x[:, start], side="right")
            bins[np.isnan(x[:, start]), at] = MISSING
        return bins


def field_count(task: Task) -> int:
    """Return how many fields a node has, with room for the largest set of categories."""
    most = max((stop - start + 1 for start, stop in task.categories), default=0)
    return SET + math.ceil(most / BITS)


def as_forest(model: Array, task: Task, depth: int) -> Array:
    """Return a view of a flat model."""
    return model.reshape(-1, outputs_of(task), field_count(task), 1 << depth)


def finished(forest: Array) -> Array:
    """Return the trees that have their leaves."""
    return forest[: int(forest[:, 0, GAIN, 0].sum())]


def forest_outputs(forest: Array, bins: Array) -> Array:
    """Return [rows, outputs], adding only the last tree if the others' sum is still known.

    Either way the trees are added in their order, so no result depends on what was known.
    """
    from clients.learners.trees.loops import add_trees  # Numba is slow to import

    trees, bins = np.ascontiguousarray(finished(forest), np.float32), np.ascontiguousarray(bins)
    rows = sha256(np.array([*bins.shape, *forest.shape[1:]]).data)
    rows.update(bins.data)
    before, now = (rows.digest() + digest for digest in _digests(trees))
    if (sums := _known.take(now)) is None:
        if (sums := _known.take(before)) is None:
            sums = np.zeros((len(bins), forest.shape[1]))
            add_trees(trees[:-1], bins, sums)
        add_trees(trees[-1:], bins, sums)
    outputs = sums.copy()
    _known.put(now, sums)
    return outputs


def _digests(trees: Array) -> tuple[bytes, bytes]:
    """Hash trees without the last, and with it. A round's jobs share one read-only forest."""
    place = trees.ctypes.data, trees.shape
    if not trees.flags.writeable and (found := _shared_digests.get(place)):
        return found
    digest = sha256(trees[:-1].data)
    before = digest.digest()
    digest.update(trees[-1:].data)
    if not trees.flags.writeable and isinstance(trees.base, np.ndarray):
        _shared_digests[place] = before, digest.digest()
        weakref.finalize(trees.base, _shared_digests.pop, place, None)
    return before, digest.digest()


def importances(forest: Array, features: int) -> Array:
    """Return by how much the splits on each feature lowered the training loss."""
    nodes = finished(forest)[..., 1:]
    return np.bincount(nodes[:, :, INPUT].astype(int).ravel(), nodes[:, :, GAIN].ravel(), features)
