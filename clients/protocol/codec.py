"""Dataclasses and arrays as one safetensors blob. Nothing is ever pickled."""

import json
from collections.abc import Callable
from dataclasses import is_dataclass
from hashlib import sha256
from types import NoneType
from typing import Any

import numpy as np
import safetensors.numpy

from clients.protocol import data, errors, messages, model, run
from clients.protocol.arrays import Array

_HEADER = "header"
_SCALARS = (str, int, float, NoneType)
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
    objects: list[tuple[str, dict[str, Any]]] = []
    numbers: dict[int, int] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, _SCALARS):
            return item
        if id(item) in numbers:
            return {"object": numbers[id(item)]}
        if isinstance(item, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.asarray(item, order="C")
            return {"array": name}
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, (tuple, list)):
            return [encode(entry) for entry in item]
        if isinstance(item, dict):
            return {"dict": {key: encode(entry) for key, entry in item.items()}}
        fields = {name: encode(getattr(item, name)) for name in item.__dataclass_fields__}
        numbers[id(item)] = len(objects)
        objects.append((type(item).__name__, fields))
        return {"object": numbers[id(item)]}

    header = json.dumps({"root": encode(value), "objects": objects}).encode()
    blob = safetensors.numpy.save({**arrays, _HEADER: np.frombuffer(header, np.uint8)})
    for held in (arrays, objects, numbers):  # `encode` is a cycle, which would keep them alive
        held.clear()
    return blob


def digest_of(*values: object) -> bytes:
    """Hash scalars, sequences and dataclasses by their JSON, which names no class."""
    return sha256(json.dumps(values, default=vars).encode()).digest()


def unpack(blob: bytes, **more_types: Callable[..., Any]) -> Any:
    """Undo `pack`. Sequences become tuples; only the protocol's types and these are built."""
    known = _SHARED_TYPES | more_types
    arrays = safetensors.numpy.load(blob)
    header = json.loads(arrays[_HEADER].tobytes())
    objects: list[object] = []
    for name, fields in header["objects"]:
        objects.append(known[name](**_decode({"dict": fields}, arrays, objects)))
    return _decode(header["root"], arrays, objects)


def _decode(item: Any, arrays: dict[str, Array], objects: list[object]) -> Any:
    if isinstance(item, list):
        return tuple([_decode(entry, arrays, objects) for entry in item])
    if not isinstance(item, dict):
        return item
    if "object" in item:
        return objects[item["object"]]
    if "array" in item:
        return arrays[item["array"]]
    return {key: _decode(entry, arrays, objects) for key, entry in item["dict"].items()}
