"""Loading a plug-in, built in or the user's, and asking what it says of itself."""

import importlib
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import Field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from clients.protocol.errors import InputError, suggest
from clients.protocol.model import Options
from clients.protocol.run import Plugin

T = TypeVar("T")

OBJECT = "object:"
"""Begins the reference of a plug-in that was given as a Python object, and so has no module."""
OBJECTS_FILE = "FEDGEN_OBJECTS"
"""The variable by which the Ray engine names its own scratch file of such objects."""


@cache
def given_objects() -> dict[str, Callable[..., Any]]:
    """Return the factories that this process holds but cannot import, by their references."""
    path = os.environ.get(OBJECTS_FILE)
    return pickle.loads(Path(path).read_bytes()) if path else {}


def search_working_directory() -> None:
    """Make modules in the working directory importable, behind the installed ones."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()


def load_factory(key: str, reference: str) -> Callable[..., Any]:
    """Import the callable that the configuration key `key` names."""
    if reference in given_objects():
        return given_objects()[reference]
    if reference.startswith(OBJECT):
        raise InputError(
            f"{key}={reference} was a Python object, and results hold no code. In Python, give it "
            f"again as {key}=... to fedgen_flwr.resume, or to results.estimator."
        )
    module_name, _, name = reference.partition(":")
    if module_name not in sys.modules:
        search_working_directory()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{key}={reference!r}: importing {module_name!r} failed ({type(error).__name__}: "
            f"{error}). Put a working {module_name}.py in the working directory, or install it."
        ) from None
    factory: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise InputError(
            f"{key}={reference!r}: {module_name} defines no function or class {name!r}."
            + suggest(name, dir(module))
        )
    return factory


def own_fields(factory: object) -> dict[str, "Field[Any]"]:
    """Return the fields that a dataclass offers as keys: those with a plain default."""
    if not is_dataclass(factory):
        return {}
    plain = bool | int | float | str
    return {f.name: f for f in fields(factory) if f.init and isinstance(f.default, plain)}


def arguments_for(factory: object, options: Options) -> dict[str, Any]:
    """Return the options that are this factory's own."""
    return {name: value for name, value in options if name in own_fields(factory)}


def build(plugin: Plugin, kind: type[T], *other_kinds: type) -> T:
    """Make a plug-in, and refuse it unless it is of one of these kinds."""
    factory = load_factory(plugin.key, plugin.reference)
    named = f"{plugin.key}={plugin.reference!r}"
    try:
        made = factory(**arguments_for(factory, plugin.options))
    except TypeError as error:
        raise InputError(
            f"{named} could not be made ({error}). Give each of its fields a default, and "
            f"define all that a fedgen_flwr.{kind.__name__} needs."
        ) from None
    if not isinstance(made, (kind, *other_kinds)):
        raise InputError(
            f"{named} returned a {type(made).__name__}. It must return a "
            f"fedgen_flwr.{kind.__name__}."
        )
    return cast("T", made)


def overrides(plugin: object, base: type, *hooks: str) -> bool:
    """Whether a plug-in has its own version of any of these methods."""
    return any(getattr(type(plugin), hook) is not getattr(base, hook) for hook in hooks)


def declared(plugin: object, trait: str, hooks: Sequence[str]) -> Any:
    """Return what a plug-in declares of itself, or None.

    A class speaks only for its own code, so a subclass that overrides one of the `hooks` loses
    the traits that it does not declare again.
    """
    for owner in (plugin, *type(plugin).__mro__):
        members = getattr(owner, "__dict__", {})
        if trait in members:
            return getattr(plugin, trait)
        if any(hook in members for hook in hooks):
            break
    return None
