"""Plug-ins that are given as Python objects. Each gets a name that follows from its content."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from clients.protocol.errors import InputError
from clients.protocol.plugins import OBJECT, given_objects
from fedgen_flwr.config.sweeps import Keys

_DIGITS = 5
_OUR_PACKAGES = ("clients", "strategies", "fedgen_flwr")


def reference_to(key: str, thing: Any) -> Any:
    """Return what a key's value is written as. An object without a name is kept, as it is now."""
    if thing is None or isinstance(thing, str | int | float):
        return thing
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is thing:
        return f"{module}:{name}"
    try:
        kept = cloudpickle.loads(cloudpickle.dumps(thing))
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
    reference = f"{OBJECT}{_title(thing, maker)}_{_digest(thing)}"
    given_objects()[reference] = kept
    return reference


def have_the_same_code(first: str, second: str) -> bool:
    """Whether two objects' references differ at most in the values of their arrays."""
    return first[-2 * _DIGITS : -_DIGITS] == second[-2 * _DIGITS : -_DIGITS]


def _title(thing: Any, maker: Any) -> str:
    """Return the name of an object's class or function, and the first of its plain arguments."""
    arguments = list(vars(thing).values()) if is_dataclass(type(thing)) else []
    if isinstance(thing, partial):
        arguments = [*thing.args, *thing.keywords.values()]
    plain = [str(value) for value in arguments if isinstance(value, str | int | float)]
    name = getattr(maker, "__name__", type(maker).__name__).strip("<>")
    return re.sub(r"\W", "_", "_".join([name, *plain[:2]]))[:40]


def _digest(thing: object) -> str:
    """Hash an object's code and settings, and apart from those the values of its arrays."""
    code, values = sha256(), sha256()
    for fact in _facts(thing, {}):
        if isinstance(fact, str):
            code.update(fact.encode())
        else:
            values.update(fact)
    return (
        code.hexdigest()[:_DIGITS] + sha256(code.digest() + values.digest()).hexdigest()[:_DIGITS]
    )


def without_a_file(keys: Keys) -> list[str]:
    """Return the references that no other process can import."""
    return [name for name in keys.references() if name.startswith((OBJECT, "__main__:"))]


def _facts(thing: Any, seen: dict[int, object]) -> Iterator[str | bytes]:
    """Yield what an object is made of. Unlike a pickle, that is the same in every process."""
    if isinstance(thing, str | bytes | int | float | None):
        yield repr(thing)
    elif hasattr(thing, "__array__") and not isinstance(thing, type | ModuleType):
        yield from _values(thing)
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # which keeps its id from being used again
        yield type(thing).__name__
        for part in _parts(thing):
            yield from _facts(part, seen)


def _values(array: Any) -> Iterator[str | bytes]:
    if not type(array).__name__.startswith("Uninitialized"):  # as a lazy layer's are
        values = np.asarray(array.detach().cpu().double() if hasattr(array, "detach") else array)
        yield repr((values.shape, getattr(array, "requires_grad", "")))
        yield repr(values.tolist()).encode() if values.dtype == object else values.tobytes()


def _parts(thing: Any) -> list[Any]:
    match thing:
        case ModuleType():
            return [thing.__name__]
        case type() if _is_a_librarys(thing):
            return [thing.__qualname__]
        case type():
            return [thing.__bases__, {k: v for k, v in vars(thing).items() if _is_a_member(k, v)}]
        case FunctionType():
            used = inspect.getclosurevars(thing)
            code = [thing.__qualname__] if _is_a_librarys(thing) else [thing.__code__, used.globals]
            return [*code, used.nonlocals, thing.__defaults__, thing.__kwdefaults__]
        case CodeType():
            return [thing.co_code, thing.co_consts, thing.co_names]
        case MethodType():
            return [thing.__self__, thing.__func__]
        case partial():
            return [thing.func, thing.args, thing.keywords]
        case Mapping():
            return list(thing.items())
        case list() | tuple():
            return list(thing)
        case set() | frozenset():
            return sorted(thing, key=repr)
    if hasattr(thing, "__dict__"):
        return [type(thing), vars(thing) | {"training": None}]  # a module's mode does not matter
    return [re.sub(r"0x\w+", "", repr(thing))]


def _is_a_member(name: str, value: object) -> bool:
    """Whether a class's attribute is its author's, and not one that Python keeps."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc"))


def _is_a_librarys(thing: type | FunctionType) -> bool:
    package = str(thing.__module__).partition(".")[0]
    is_installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package != "__main__" and (
        is_installed or package in (*_OUR_PACKAGES, *sys.stdlib_module_names)
    )
