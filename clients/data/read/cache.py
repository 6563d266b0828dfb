"""Decoded data sets on disk, so that each is decoded once however many workers ask."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from clients.data.dataset import Dataset, Labels
from clients.protocol.codec import digest_of, pack, unpack
from clients.protocol.errors import InputError
from clients.protocol.version import __version__

_VERSION = 8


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
                stored: Dataset = unpack(path.read_bytes(), Dataset=Dataset, Labels=Labels)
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
