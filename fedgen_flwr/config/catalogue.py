"""All keys and all plug-ins by name: the core's keys, and those that a plug-in brings."""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from pydantic import ConfigDict, TypeAdapter

from clients.learners import registry
from clients.learners.family import Family
from clients.protocol.model import Options
from clients.protocol.plugins import load_factory, own_fields
from clients.protocol.run import Plugin
from fedgen_flwr.config.keys import NO_FAULT, Auto, Config

Value: TypeAlias = bool | int | float | str
_PLAIN_TYPES = {"bool": bool, "int": int, "float": float, "str": str}


@dataclass(frozen=True)
class Key:
    """A configuration key.

    Attributes:
        allowed: Its values in words, if its `kind` does not say them well.
        shapes: Whether it can change a result, and so must stay as it is when a study goes on.
    """

    default: Value
    kind: Any
    meaning: str = ""
    group: str = ""
    allowed: str | None = None
    sweeps: bool = True
    shapes: bool = True
    is_for_sgd: bool = False

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """What checks a value."""
        return TypeAdapter(self.kind, config=ConfigDict(allow_inf_nan=False))

    @property
    def is_text(self) -> bool:
        """Whether the key takes any text."""
        return getattr(self.kind, "__origin__", self.kind) is str


def _found_in(package: str) -> dict[str, str]:
    """Return the plug-in in each file of a package: the class that is named like the file."""
    found = {}
    for file in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{file.name}")
        name = next(name for name in vars(module) if name.lower() == file.name.replace("_", ""))
        found[file.name.replace("_", "-")] = f"{module.__name__}:{name}"
    return found


_ALGORITHMS = _found_in("fedgen_flwr.algorithms")
_SOLVERS = {
    name: _ALGORITHMS.pop(str(name))
    for family in registry.FAMILIES.values()
    for name in (family.algorithm, family.guarded_algorithm)
    if name
}
"""Each fits one model only, so `solver=exact` chooses it and `strategy` cannot."""

BUILT_IN = {
    "personalise": {"finetune": _ALGORITHMS["finetune"]},
    "strategy": _ALGORITHMS,
    "fault": {NO_FAULT: "fedgen_flwr:Fault"} | _found_in("fedgen_flwr.faults"),
    "metrics": _found_in("fedgen_flwr.metrics"),
    "model": registry.BUILT_IN,
    "local": {},
}
"""For each key that names plug-ins, the built-in names and the `module:factory` of each."""
WITH_OWN_KEYS = ("strategy", "fault")
"""The keys whose built-in plug-ins bring keys of their own."""


def reference(key: str, name: str) -> str:
    """Return the `module:factory` that a name stands for."""
    return BUILT_IN[key].get(name, name)


def solver_of(family: Family, *, has_cell_rule: bool) -> str:
    """Return the `module:factory` of a family's own algorithm."""
    own = family.algorithm
    if has_cell_rule and family.guarded_algorithm:
        own = family.guarded_algorithm
    return _SOLVERS[own] if isinstance(own, str) else f"{own.__module__}:{own.__qualname__}"


def keys_of(key: str, name: str) -> dict[str, Key]:
    """Return the keys that a plug-in offers, spelt with hyphens."""
    factory, offered = load_factory(key, reference(key, name)), {}
    if hasattr(factory, "aggregate_train"):  # Flower is slow to import, and only this needs it
        from fedgen_flwr.adapter import arguments_of

        defaults = arguments_of(factory)
        return {n.replace("_", "-"): Key(value, type(value)) for n, value in defaults.items()}
    for field in own_fields(factory).values():
        kind = field.type
        if isinstance(kind, str):  # its module postpones annotations
            kind = _PLAIN_TYPES.get(kind, type(field.default))
        meaning = f"`{name}`: {field.metadata.get('help', field.name)}."
        offered[field.name.replace("_", "-")] = Key(field.default, kind, meaning)  # type: ignore[arg-type]
    return offered


def built_in_owners() -> Iterator[tuple[str, str]]:
    """Yield the key and the name of each built-in plug-in that may have keys of its own."""
    return ((key, name) for key in WITH_OWN_KEYS for name in BUILT_IN[key])


def _own_keys() -> dict[str, Key]:
    """Where built-in plug-ins share a key but not its default, the default is `auto`."""
    owners: dict[str, list[Key]] = {}
    for owner in built_in_owners():
        for name, key in keys_of(*owner).items():
            owners.setdefault(name, []).append(key)
    merged = {}
    for name, keys in owners.items():
        default, kind = keys[0].default, keys[0].kind
        meanings = [key.meaning for key in keys]
        if any(key.default != default for key in keys):
            default, kind = "auto", kind | Auto
            meanings = [f"{key.meaning} Auto is {key.default:g}." for key in keys]
        merged[name] = Key(default, kind, " ".join(meanings), "Built-in plug-ins")
    return merged


def _core_keys() -> Iterator[tuple[str, Key]]:
    group: Any
    for group in reversed(Config.__bases__):
        for field in group.model_fields.values():
            kind, marks = field.rebuild_annotation(), field.metadata
            yield (
                field.alias,
                Key(
                    field.default,
                    kind | Literal[field.default] if "open" in marks else kind,
                    " ".join(field.description.split()),
                    group.__doc__,
                    field.title,
                    sweeps="single" not in marks,
                    shapes="practical" not in marks,
                    is_for_sgd="for SGD" in marks,
                ),
            )


OWN_KEYS = _own_keys()
"""The keys of built-in plug-ins. Like a user's, each varies only in the settings that use it."""
KEYS = dict(_core_keys())
"""The keys that need no plug-in of the user's, in the order in which a sweep goes through them."""
DEFAULTS = {name: key.default for name, key in KEYS.items()}
UNCHANGED = DEFAULTS | {"passes": 1}
"""What a `Config` has for a key that asks for nothing."""
DOCUMENTED = KEYS | OWN_KEYS


def shapes(name: str) -> bool:
    """Whether a key can change a result, as any key of a user's plug-in can."""
    return name not in KEYS or KEYS[name].shapes


def own_options(config: Config) -> Options:
    """Return the values of plug-ins' own keys, by the names of their fields."""
    extra = config.model_extra or {}
    return tuple((name.replace("-", "_"), value) for name, value in extra.items())


def plugin(config: Config, key: str, name: str) -> Plugin:
    """Return the plug-in that a key names, with its own keys' values."""
    return Plugin(key, reference(key, name), own_options(config))
