"""Two caches: one in memory for things of very different sizes, and decoded data sets on disk."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock
from safetensors import SafetensorError

from clients.data.dataset import Dataset, Labels
from clients.data.images import ImagesOnDisk
from clients.protocol import __version__
from clients.protocol.codec import digest_of, pack, unpack
from clients.protocol.errors import InputError

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the most recently used values whose sizes fit in a budget. Threads may share it."""

    def __init__(self, size_of: Callable[[T], int]) -> None:
        self._size_of, self._size = size_of, 0
        self._values: OrderedDict[object, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: object, make: Callable[[], T], room: int) -> T:
        """Return the value under `key`. Threads that make it at once all get the first one's."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        made = make()
        with self._lock:
            if (value := self._values.setdefault(key, made)) is made:
                self._size += self._size_of(made)
            while self._size > room and len(self._values) > 1:
                self._size -= self._size_of(self._values.popitem(last=False)[1])
            return value


_VERSION = 12
"""Raise it when a file would be decoded differently, so that no stale copy is used."""


def cache_directory() -> Path:
    """Return `FEDGEN_CACHE_DIR`, or else `fedgen` in the user's cache."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEDGEN_CACHE_DIR") or base / "fedgen")


def cached(key: object, decode: Callable[[], Dataset]) -> Dataset:
    """Return the data set stored under `key`, decoding and storing it first if need be."""
    path = cache_directory() / f"{digest_of(__version__, _VERSION, key).hex()[:24]}.rows"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            try:
                return unpack(path, Dataset=Dataset, Labels=Labels, ImagesOnDisk=ImagesOnDisk)
            except (FileNotFoundError, SafetensorError):
                stored = decode()
                draft = path.with_suffix(".draft")
                draft.write_bytes(pack(stored))
                draft.replace(path)
                return stored
    except OSError as error:
        raise InputError(
            f"{error.filename or path} cannot be used ({error.strerror}). If it is in the data "
            "cache, set FEDGEN_CACHE_DIR to a folder with room that you can write to."
        ) from None
