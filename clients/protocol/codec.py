"""Dataclasses and arrays as one safetensors blob. Nothing is ever pickled."""

import json
from collections.abc import Callable
from dataclasses import is_dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from clients.protocol import data, errors, messages, model, run
from clients.protocol.arrays import Array

_JSON = "json"
"""The tensor that has all but the arrays."""
_ARRAY, _TYPE, _NUMBER = "(array)", "(type)", "(number)"
"""Keys that mark a JSON object as an array's name, or as a dataclass."""
_SHARED_TYPES = {
    value.__name__: value
    for module in (errors, data, model, run, messages)
    for value in vars(module).values()
    if isinstance(value, type) and is_dataclass(value)
}


def pack(value: object) -> bytes:
    """Serialise nested dataclasses, dicts, sequences, arrays and scalars.

    An object that occurs many times, as a setting does in a stack, is written once.
    """
    arrays: dict[str, Array] = {}
    numbers: dict[int, int] = {}

    def as_json(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.asarray(item, order="C")
            return {_ARRAY: name}
        if id(item) in numbers:
            return {_NUMBER: numbers[id(item)]}
        numbers[id(item)] = len(numbers)
        fields = {name: getattr(item, name) for name in item.__dataclass_fields__}
        return {_TYPE: type(item).__name__, _NUMBER: numbers[id(item)], **fields}

    text = json.dumps(value, default=as_json).encode()
    return safetensors.numpy.save(arrays | {_JSON: np.frombuffer(text, np.uint8)})


def digest_of(*values: object) -> bytes:
    """Hash scalars, sequences and dataclasses by their JSON, which names no class."""
    return sha256(json.dumps(values, default=vars).encode()).digest()


def unpack(blob: bytes | Path, **more_types: Callable[..., Any]) -> Any:
    """Undo `pack`. Sequences become tuples; only the protocol's types and these are built."""
    load: Any = safetensors.numpy.load_file if isinstance(blob, Path) else safetensors.numpy.load
    known, arrays = _SHARED_TYPES | more_types, load(blob)
    objects: dict[int, object] = {}

    def from_json(entries: dict[str, Any]) -> Any:
        if _ARRAY in entries:
            return arrays[entries[_ARRAY]]
        number = entries.pop(_NUMBER, None)
        if number in objects:
            return objects[number]
        entries = {key: _with_tuples(entry) for key, entry in entries.items()}
        if number is None:
            return entries
        objects[number] = known[entries.pop(_TYPE)](**entries)
        return objects[number]

    return _with_tuples(json.loads(arrays[_JSON].tobytes(), object_hook=from_json))


def _with_tuples(item: Any) -> Any:
    return tuple(map(_with_tuples, item)) if isinstance(item, list) else item
