"""Checking what a user gives for one key."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import ValidationError

from clients.protocol.data import split_names
from clients.protocol.errors import InputError, listing, suggest
from fedgen_flwr.config.catalogue import BUILT_IN, Key, Value

MOST_SETTINGS = 10_000
_FACTORY = r"[A-Za-z_][\w.]*:[A-Za-z_]\w*"


def split_sweep(name: str, key: Key, value: object) -> list[Any]:
    """Return the values of a list or of a text with commas, not yet checked."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    parts: list[Any] = [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        if key.is_text and not key.sweeps:  # a list of names, such as of columns
            return [",".join(map(str, value))]
        parts = list(itertools.islice(value, MOST_SETTINGS + 1))
    elif isinstance(value, str) and (key.sweeps or not key.is_text):
        parts = [part.strip() for part in value.split(",")]
        if len(parts) > 1 and any(re.fullmatch(r"0\d+", part) for part in parts):
            raise InputError(
                f"{name}={value!r}: a comma separates the values of a sweep. Write a number with "
                "a decimal point and without grouping, such as 0.01 or 1000."
            )
    if len(parts) > 1 and not key.sweeps:
        raise InputError(f"{name}={value!r}: this key cannot be swept. Give one value.")
    return [part.item() if isinstance(part, np.generic) else part for part in parts]


def checked(name: str, key: Key, value: Any) -> Value:
    """Return one value in the key's type, or refuse it and say what is allowed."""
    if key.is_text and type(value) is int:
        value = str(value)
    words = BUILT_IN.get(name, ()) if key.is_text else re.findall(r"'([\w-]+)'", repr(key.kind))
    if isinstance(value, str) and value.strip().lower() in words:
        value = value.strip().lower()
    with suppress(ValidationError):
        result = key.adapter.validate_python(value)
        if isinstance(result, bool) or not isinstance(value, bool):  # True is no number here
            if name in BUILT_IN and result != key.default:
                _check_plugins(name, result)
            return result
    message = f"{name}={value!r} is not allowed. Give {key.allowed or _describe(key)}."
    if key.sweeps and not key.is_text and re.search(r"[\[\]();:]|\.\.|\d-\d", str(value)):
        message += f" A sweep lists its values with commas alone: {name}=a,b,c."
    raise InputError(message)


def _check_plugins(key: str, text: str) -> None:
    may_be_empty = key in ("metrics", "local", "personalise")
    names = split_names(text) if may_be_empty else [text]
    for name in names:
        module, _, factory = name.partition(":")
        if name not in BUILT_IN[key] and not re.fullmatch(_FACTORY, name):
            choices = listing([*BUILT_IN[key], "module:factory"])
            raise InputError(
                f"{key}={name!r} is unknown.{suggest(name, BUILT_IN[key])} Give {choices}."
            )
        if module.endswith(".py"):
            raise InputError(f"{key}={name!r} names a file. Write {module[:-3]}:{factory}.")
        if (package := module.partition(".")[0]) in ("clients", "strategies", "experiments"):
            raise InputError(
                f"{key}={name!r}: {package} is one of FedGen's own packages. Rename your module."
            )


def _describe(key: Key) -> str:
    schema = key.adapter.json_schema()
    kinds = schema.get("anyOf", [schema])
    return " or ".join(_describe_kind(kind) for kind in kinds if "pattern" not in kind)


def _describe_kind(kind: dict[str, Any]) -> str:
    if "enum" in kind or "const" in kind:
        return " or ".join(map(repr, kind.get("enum", [kind.get("const")])))
    names = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}
    limits = {
        "minimum": "from",
        "exclusiveMinimum": "above",
        "maximum": "up to",
        "exclusiveMaximum": "and below",
    }
    words = [
        f"{word} {kind[name]:,.9g}" for name, word in limits.items() if kind.get(name, 1e9) < 1e9
    ]
    return " ".join([names.get(kind["type"], "text"), *words])
