"""A study's configuration: checked values for the keys, some of them swept."""

import itertools
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clients.protocol.data import split_names
from clients.protocol.errors import InputError, suggest
from fedgen_flwr.config.catalogue import (
    BUILT_IN,
    DOCUMENTED,
    KEYS,
    OWN_KEYS,
    WITH_OWN_KEYS,
    Key,
    Value,
    built_in_owners,
    keys_of,
)
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.values import MOST_SETTINGS, checked, split_sweep

MOST_RUNS = 200_000
_SYNONYMS = {"rounds": "R", "clients": "K", "learning-rate": "lr", "data": "dataset"}


@dataclass(frozen=True)
class Keys:
    """The values of the keys that were given; a swept key has several.

    The own keys of a user's plug-in are checked only by `settings`, which imports it. Results
    therefore open on a machine that lacks the user's code.
    """

    given: dict[str, tuple[Value, ...]]

    @classmethod
    def parse(cls, raw: Mapping[str, object]) -> "Keys":
        """Check keys and values from any source. Keys may be spelt with underscores."""
        given = {}
        for spelling, value in raw.items():
            if (name := canonical(spelling)) in given:
                raise InputError(f"{name} is given twice. Give it once, with commas: {name}=a,b.")
            given[name] = _values(name, value)
        keys = cls({name: given[name] for name in [*KEYS, *given] if name in given})
        if (unknown := [n for n in keys.own if n not in OWN_KEYS]) and not keys.references():
            raise _unknown_key(unknown[0], {})
        settings = math.prod(map(len, given.values()))
        refuse_if_large(settings, settings * keys.first.trials * keys.first.repeats)
        return keys

    @property
    def own(self) -> list[str]:
        """The keys that only a plug-in can know. With `auto`, each algorithm keeps its default."""
        left_open = [name for name in OWN_KEYS if self.given.get(name) == ("auto",)]
        return [name for name in self.given if name not in KEYS and name not in left_open]

    @cached_property
    def offered(self) -> dict[str, str]:
        """The fields of the user's plug-ins, each with its plug-in. This imports them."""
        offered: dict[str, str] = {}
        for key in BUILT_IN:
            for name in self.references(key):
                with suppress(InputError):  # a server need not be able to import a model
                    offered |= dict.fromkeys(keys_of(key, name), name)
        return offered

    @property
    def of_faults(self) -> list[str]:
        """The keys that say how clients misbehave. Like those of the data, they set the problem."""
        own = (keys_of("fault", str(name)) for name in self.given.get("fault", ()))
        return ["fault", "faulty", *itertools.chain(*own)]

    @property
    def swept(self) -> tuple[str, ...]:
        """The keys with more than one value."""
        return tuple(key for key, values in self.given.items() if len(values) > 1)

    @property
    def first(self) -> Config:
        """The first setting. Keys that cannot be swept have their only value in it."""
        return Config.of({key: values[0] for key, values in self.given.items()})

    def settings(self) -> list[Config]:
        """Return every combination of the swept values, the last key varying fastest.

        A plug-in's own key varies only in the settings that use that plug-in.
        """
        offers, settings = self._offers(), {}
        for combination in itertools.product(*self.given.values()):
            values = dict(zip(self.given, combination, strict=True))
            in_force = [keys for (key, name), keys in offers.items() if name in _names(values[key])]
            for name in self.own:
                value = values.pop(name)
                for keys in (keys for keys in in_force if name in keys):
                    values[name] = checked(name, keys[name], value)
            settings[tuple(values.items())] = values
        return [Config.of(values) for values in settings.values()]

    def _offers(self) -> dict[tuple[str, str], dict[str, Key]]:
        """Return the keys of the plug-ins that are named, importing no more than it takes.

        Models come last, because a server need not have PyTorch.
        """
        offers, known = {}, dict[str, Key]()
        for key in BUILT_IN:
            if known.keys() >= set(self.own):
                break
            names = self.given.get(key, ()) if key in WITH_OWN_KEYS else self.references(key)
            for name in map(str, names):
                offers[key, name] = keys_of(key, name)
                known |= offers[key, name]
        if unknown := [name for name in self.own if name not in known]:
            raise _unknown_key(unknown[0], known)
        return offers

    def flat(self) -> dict[str, Value]:
        """Return the given keys as Flower and recipes take them: a sweep is one string."""
        return {
            key: values[0] if len(values) == 1 else ",".join(map(spell, values))
            for key, values in self.given.items()
        }

    def references(self, *keys: str) -> list[str]:
        """Return each `module:factory` that these keys name; by default, that any key does."""
        values = (value for key in keys or BUILT_IN for value in self.given.get(key, ()))
        return [name for value in values for name in _names(value) if ":" in name]

    def updated(self, raw: Mapping[str, object]) -> "Keys":
        """Return these keys with some replaced."""
        replaced = set(map(canonical, raw))
        return Keys.parse({**{k: v for k, v in self.given.items() if k not in replaced}, **raw})


def canonical(spelling: str) -> str:
    """Return a key's name with hyphens."""
    return spelling.strip().replace("_", "-")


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


def _names(value: Value) -> tuple[str, ...]:
    return split_names(str(value))


def _values(name: str, value: object) -> tuple[Value, ...]:
    parts = split_sweep(name, KEYS.get(name, Key("", Any)), value)
    values = tuple(
        checked(name, KEYS[name], part) if name in KEYS else spell(part) for part in parts
    )
    if not values or len(set(values)) < len(values):
        raise InputError(f"{name}={value!r}: give at least one value, and none twice.")
    return values


def _unknown_key(name: str, own: Mapping[str, Key]) -> InputError:
    if owners := [owner for owner in built_in_owners() if name in keys_of(*owner)]:
        needed = f"{owners[0][0]}={' or '.join(plugin for _, plugin in owners)}"
        return InputError(
            f"{name} would have no effect: it needs {needed}. Set that, or leave the key out."
        )
    offer = suggest(_SYNONYMS.get(name.removeprefix("num-"), name), [*DOCUMENTED, *own])
    return InputError(f"There is no key {name!r}.{offer} `fedgen keys` lists the built-in ones.")
