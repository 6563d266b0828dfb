"""Checking what a user gives for one key."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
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
        parts = list(itertools.islice(value, MOST_SETTINGS + 1))
        if key.is_text and not key.sweeps:
            parts = [",".join(map(str, parts))]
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
    try:
        result: Value = key.adapter.validate_python(value)
    except ValidationError:
        pass
    else:
        if isinstance(result, bool) or not isinstance(value, bool):  # True is no number here
            _check_text(name, str(result))
            return result
    schema = key.adapter.json_schema()
    allowed = " or ".join(
        _describe(kind) for kind in schema.get("anyOf", [schema]) if "pattern" not in kind
    )
    if name == "epsilon" and key.group:
        allowed = "a number from 0.01 to 1000, or inf"
    message = f"{name}={value!r} is not allowed. Give {allowed}."
    if key.sweeps and re.search(r"[\[\]();:]|\.\.|\d-\d", str(value)):
        message += f" A sweep lists its values with commas alone: {name}=a,b,c."
    raise InputError(message)


def _check_text(name: str, text: str) -> None:
    if name in BUILT_IN and (name, text) != ("metrics", "auto"):
        optional = name in ("metrics", "local", "personalise")
        plugins = split_names(text) if optional else [text]
        for plugin in plugins:
            _check_plugin(name, plugin)
    if name == "device" and not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise InputError(f"device={text!r} is unknown. Give auto, cpu, cuda or cuda:N.")
    if name == "hidden" and not re.fullmatch(r"[1-9]\d{0,3}(-[1-9]\d{0,3}){0,19}", text):
        raise InputError(
            f"hidden={text!r} is not allowed. Give up to 20 widths from 1 to 9999, joined by "
            "hyphens, such as 200-200."
        )
    if name == "name" and (re.search(r"[/\\\x00-\x1f]", text) or text.startswith(".")):
        raise InputError(
            f"name={text!r} must be a plain folder name. Use output-dir for its place."
        )
    if name == "dataset" and not text:
        raise InputError("dataset='' names nothing. Give a name, a hub id or a path.")


def _check_plugin(key: str, name: str) -> None:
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


def _describe(kind: dict[str, Any]) -> str:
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
