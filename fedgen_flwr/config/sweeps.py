"""A study's configuration: checked values for the keys, some of them swept."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pydantic import ValidationError

from clients.protocol.errors import InputError, listing, suggest
from clients.protocol.terms import NETWORKS
from fedgen_flwr.config.keys import FIELDS, Config, trait
from strategies.aggregators import BUILT_IN

Value: TypeAlias = bool | int | float | str
MOST_RUNS = 200_000
MOST_SETTINGS = 10_000
DEFAULTS: dict[str, Value] = {key: field.default for key, field in FIELDS.items()}

_CHOICES = {"model": ("svm", "linear", *NETWORKS), "strategy": BUILT_IN, "local": ("",)}
_FACTORY = r"[A-Za-z_][\w.]*:[A-Za-z_]\w*"


@dataclass(frozen=True)
class Keys:
    """The values of the keys that were given; a swept key has several."""

    given: dict[str, tuple[Value, ...]]

    @classmethod
    def parse(cls, raw: Mapping[str, object]) -> "Keys":
        """Check keys and values from any source. Keys may be spelt with underscores."""
        given = {}
        for spelling, value in raw.items():
            key = canonical(spelling)
            if key in given:
                raise InputError(f"{key} is given twice. Give it once; {key}=a,b sweeps it.")
            given[key] = _values(key, value)
        keys = cls({key: given[key] for key in FIELDS if key in given})
        settings = math.prod(map(len, given.values()))
        refuse_if_large(settings, settings * keys.first.trials * keys.first.repeats)
        return keys

    @property
    def swept(self) -> tuple[str, ...]:
        """The keys with more than one value."""
        return tuple(key for key, values in self.given.items() if len(values) > 1)

    @property
    def first(self) -> Config:
        """The first setting. Keys that cannot be swept have their only value in it."""
        return Config.model_validate({key: values[0] for key, values in self.given.items()})

    def settings(self) -> list[Config]:
        """Return every combination of the swept values, the last key varying fastest."""
        combinations = itertools.product(*self.given.values())
        return [Config.model_validate(dict(zip(self.given, c, strict=True))) for c in combinations]

    def flat(self) -> dict[str, Value]:
        """Return the given keys as Flower and recipes take them: a sweep is one string."""
        return {
            key: values[0] if len(values) == 1 else ",".join(map(spell, values))
            for key, values in self.given.items()
        }

    def references(self) -> list[str]:
        """Return each `module:factory` that the keys name."""
        return [str(v) for key in _CHOICES for v in self.given.get(key, ()) if ":" in str(v)]

    def updated(self, raw: Mapping[str, object]) -> "Keys":
        """Return these keys with some replaced."""
        return Keys.parse({**self.given, **Keys.parse(raw).given})


def canonical(spelling: str) -> str:
    """Return a key's name with hyphens, or refuse it and offer the nearest."""
    key = spelling.strip().replace("_", "-")
    if key not in FIELDS:
        synonyms = {"rounds": "R", "clients": "K", "learning-rate": "lr", "data": "dataset"}
        offer = suggest(synonyms.get(key.removeprefix("num-"), key), FIELDS)
        raise InputError(f"There is no key {spelling!r}.{offer} `fedgen keys` lists them all.")
    return key


def spell(value: object) -> str:
    """Write a value as it is typed on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def output_directory(value: str = "") -> Path:
    """Return the folder that the key `output-dir` means."""
    chosen = value or os.environ.get("FEDGEN_OUTPUT_DIR") or "~/fedgen-results"
    return Path(chosen).expanduser().absolute()


def refuse_if_large(settings: int, runs: int) -> None:
    """Refuse a study beyond the stated size."""
    if settings > MOST_SETTINGS or runs > MOST_RUNS:
        raise InputError(
            f"This study has {settings:,} settings and {runs:,} runs; the limits are "
            f"{MOST_SETTINGS:,} and {MOST_RUNS:,}. Lower trials, or sweep fewer values."
        )


def _values(key: str, value: object) -> tuple[Value, ...]:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_text = FIELDS[key].annotation is str
    parts: list[Any] = [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        parts = list(itertools.islice(value, MOST_SETTINGS + 1))
        if is_text and not trait(key, "sweeps"):
            parts = [",".join(map(str, parts))]
    elif isinstance(value, str) and (trait(key, "sweeps") or not is_text):
        parts = [part.strip() for part in value.split(",")]
        if len(parts) > 1 and any(re.fullmatch(r"0\d+", part) for part in parts):
            raise InputError(
                f"{key}={value!r}: a comma separates the values of a sweep. Write a number with "
                "a decimal point and without grouping, such as 0.01 or 1000."
            )
    if len(parts) > 1 and not trait(key, "sweeps"):
        raise InputError(f"{key}={value!r}: this key cannot be swept. Give one value.")
    refuse_if_large(len(parts), len(parts))
    values = tuple(_checked(key, part) for part in parts)
    if not values or len(set(values)) < len(values):
        raise InputError(f"{key}={value!r}: give at least one value, and none twice.")
    return values


def _checked(key: str, value: Any) -> Value:
    field = FIELDS[key]
    if isinstance(value, np.generic):
        value = value.item()
    if field.annotation is str and type(value) is int:
        value = str(value)
    schema = _SCHEMAS[key]
    kinds = schema.get("anyOf", [schema])
    if isinstance(value, str) and (field.annotation is not str or key in _CHOICES):
        words = [w for kind in kinds for w in kind.get("enum", [kind.get("const")])]
        if (lowered := value.strip().lower()) in (*words, *_CHOICES.get(key, ())):
            value = lowered
    try:
        checked: Value = getattr(Config.model_validate({key: value}), key.replace("-", "_"))
    except ValidationError:
        pass
    else:
        if isinstance(checked, bool) or not isinstance(value, bool):  # True is no number here
            _check_text(key, checked)
            return checked
    meant_sweep = trait(key, "sweeps") and re.search(r"[\[\]();:]|\.\.|\d-\d", str(value))
    raise InputError(
        f"{key}={value!r} is not allowed. Give {' or '.join(map(_describe, kinds))}."
        + f" A sweep lists its values with commas alone: {key}=a,b,c." * bool(meant_sweep)
    )


def _check_text(key: str, value: Value) -> None:
    text = str(value)
    if (key, text.lower()) == ("strategy", "fedprox"):
        raise InputError("FedProx changes the clients' loss, not the server. Set proximal=0.01.")
    if key in _CHOICES and text not in _CHOICES[key] and not re.fullmatch(_FACTORY, text):
        choices = listing([*filter(None, _CHOICES[key]), "module:factory"])
        raise InputError(
            f"{key}={text!r} is unknown.{suggest(text, _CHOICES[key])} Give {choices}."
        )
    if key == "device" and not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise InputError(f"device={text!r} is unknown. Give auto, cpu, cuda or cuda:N.")
    if key == "name" and (re.search(r"[/\\\x00-\x1f]", text) or text.startswith(".")):
        raise InputError(
            f"name={text!r} must be a plain folder name. Use output-dir for its place."
        )
    if key == "dataset" and not text:
        raise InputError("dataset='' names nothing. Give a name, a hub id or a path.")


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
    words = [f"{word} {kind[name]:g}" for name, word in limits.items() if kind.get(name, 1e9) < 1e9]
    return " ".join([names.get(kind["type"], "text"), *words])


_SCHEMAS: dict[str, dict[str, Any]] = Config.model_json_schema()["properties"]
