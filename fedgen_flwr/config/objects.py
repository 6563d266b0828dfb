"""Plug-ins that are given as Python objects. Each gets a name that follows from its content."""

import copy
import re
import sys
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

from clients.protocol.errors import InputError
from clients.protocol.plugins import OBJECT, given_objects
from fedgen_flwr.config.object_digest import globals_in, object_digest
from fedgen_flwr.config.sweeps import Keys


def reference_to(key: str, thing: Any) -> Any:
    """Return what a key's value is written as. An object without a name is kept, as it is now."""
    if thing is None or isinstance(thing, str | int | float):
        return thing
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is thing:
        return f"{module}:{name}"
    kept: Any
    try:
        kept = _as_it_is_now(thing) if isinstance(thing, FunctionType) else copy.deepcopy(thing)
    except Exception as error:
        raise InputError(
            f"{key} is an object that cannot be copied ({error}). Give a function that builds it."
        ) from None
    maker = thing.func if isinstance(thing, partial) else thing
    is_a_module = hasattr(thing, "state_dict") and not isinstance(thing, type)
    if is_a_module or not callable(thing):  # an instance, of which every user gets a copy
        kept = partial(copy.deepcopy, kept)
    if hasattr(maker, "family"):
        kept.family = maker.family
    reference = f"{OBJECT}{_title(thing, maker)}_{object_digest(thing)}"
    given_objects()[reference] = kept
    return reference


def _as_it_is_now(function: FunctionType) -> FunctionType:
    """Return a function that does not see its variables being bound anew, as in a loop."""
    cells = tuple(CellType(cell.cell_contents) for cell in function.__closure__ or ())
    names = {"__name__", "__package__", *globals_in(function.__code__)}
    variables = {name: value for name, value in function.__globals__.items() if name in names}
    kept = FunctionType(function.__code__, variables, None, function.__defaults__, cells)
    kept.__kwdefaults__ = function.__kwdefaults__
    vars(kept).update(vars(function))
    return kept


def _title(thing: Any, maker: Any) -> str:
    """Return the name of an object's class or function, and the first of its plain arguments."""
    arguments = list(vars(thing).values()) if is_dataclass(type(thing)) else []
    if isinstance(thing, partial):
        arguments = [*thing.args, *thing.keywords.values()]
    plain = [str(value) for value in arguments if isinstance(value, str | int | float)]
    name = getattr(maker, "__name__", type(maker).__name__).strip("<>")
    return re.sub(r"\W", "_", "_".join([name, *plain[:2]]))[:40]


def without_a_file(keys: Keys) -> list[str]:
    """Return the references that no other process can import."""
    return [name for name in keys.references() if name.startswith((OBJECT, "__main__:"))]
