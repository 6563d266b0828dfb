"""Encoded rows, computed when first needed and shared by all runs and threads of a process."""

import math
import threading

import numpy as np

from clients.data.caches import Cache
from clients.data.split.pool import Rows
from clients.learners.encoders import Encoder, Raw
from clients.protocol.arrays import Array, read_only

_BLOCK_VALUES = 1 << 21
_CACHE_LINE = 64
_ABSENT, _CLAIMED, _READY = 0, 1, 2


class Encoded:
    """The rows of one table under one encoder. They are kept only if they fit in `room` bytes."""

    def __init__(self, rows: Rows, encoder: Encoder, room: int) -> None:
        self._raw, self._encoder = rows.x, encoder
        self._room = room
        self._name = object()  # stands for it in `_grams`, which must not keep its rows alive
        sample = encoder(rows.x[:1])
        in_memory = isinstance(rows.x, np.ndarray)
        values = _BLOCK_VALUES if in_memory else 8 * _BLOCK_VALUES  # a GPU needs many large images
        self.block_rows = max(1, values // max(sample.size, rows.x[0].size))
        self.bytes = rows.x.nbytes
        self.row_bytes = sample.nbytes
        size = rows.usable * sample.nbytes
        self.bytes_needed = self.bytes + size
        self._state = np.full(len(rows.x), _ABSENT, np.int8)
        self._changed = threading.Condition()
        self._kept: Array | None = None
        self._slots = np.arange(len(rows.x))
        if isinstance(encoder, Raw):
            self._kept = rows.x if in_memory else None
            self._state[:] = _READY
        elif self.bytes_needed <= room:
            self._kept = _aligned((rows.usable, *sample.shape[1:]), sample.dtype)
            self._slots = np.cumsum(rows.in_use) - 1
            self.bytes += size

    @property
    def is_kept(self) -> bool:
        """Whether a row is encoded only once, if at all."""
        return self._kept is not None or isinstance(self._encoder, Raw)

    def prepare(self, index: Array) -> None:
        """Encode the rows that are not yet encoded, a block at a time, beside other threads."""
        if self._kept is not None and len(index := index[self._state[index] != _READY]):
            index = np.sort(index)  # `np.unique` hashes, which is slow for millions of rows
            index = index[np.append(True, index[1:] != index[:-1])]
            blocks = np.split(index, range(self.block_rows, len(index), self.block_rows))
            for waits in (False, True):  # first what no other thread has claimed
                for block in blocks:
                    self._encode(block, waits=waits)

    def _encode(self, index: Array, *, waits: bool) -> None:
        assert self._kept is not None
        while len(index := index[self._state[index] != _READY]):
            with self._changed:
                block = index[self._state[index] == _ABSENT]
                self._state[block] = _CLAIMED
                if not (len(block) or waits):
                    return
                if not len(block):
                    self._changed.wait(0.05)
                    continue
            state = _ABSENT
            try:
                self._kept[self._slots[block]] = self._encoder(self._raw[block])
                state = _READY
            finally:
                with self._changed:
                    self._state[block] = state
                    self._changed.notify_all()

    def take(self, index: Array) -> Array:
        """Return a copy of rows that have been prepared."""
        if self._kept is not None:
            return self._kept.take(self._slots[index], axis=0)
        if isinstance(self._encoder, Raw):  # images on disk, which refuse too many at once
            return self._raw[index]
        blocks = np.split(index, range(self.block_rows, len(index), self.block_rows))
        return np.concatenate([self._encoder(self._raw[block]) for block in blocks])

    def locate(self, index: Array) -> tuple[Array, Array]:
        """Return a read-only table, and where in it these prepared rows are."""
        if self._kept is None:
            return read_only(self.take(index)), np.arange(len(index))
        return read_only(self._kept), self._slots[index]

    def gram(self, index: Array) -> Array:
        """Return the products of these prepared rows with each other."""

        def multiply() -> Array:
            from clients.learners.gram import gram_matrix  # Numba is slow to import

            table, places = self.locate(index)
            return gram_matrix(table.reshape(len(table), -1), places)

        return _grams.get((self._name, index.tobytes()), multiply, self._room // 2)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Return an empty array that starts on a cache line, which vector loops read a tenth faster."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


_grams: Cache[Array] = Cache(lambda gram: gram.nbytes + 8 * len(gram) + 500)
_encodings: Cache[Encoded] = Cache(lambda encoding: encoding.bytes)


def encoded(rows: Rows, encoder: Encoder, room: int) -> Encoded:
    """Return the shared encoding, forgetting the least recently used beyond `room` bytes."""
    return _encodings.get((rows.key, encoder, room), lambda: Encoded(rows, encoder, room), room)
