"""A hash of a Python object's code and values, which is the same in every process."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_OUR_PACKAGES = ("clients", "strategies", "fedgen_flwr")
_DIGITS = 5


def have_the_same_code(first: str, second: str) -> bool:
    """Whether two objects' references differ at most in the values of their arrays."""
    return first[-2 * _DIGITS : -_DIGITS] == second[-2 * _DIGITS : -_DIGITS]


def object_digest(thing: object) -> str:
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


def _facts(thing: Any, seen: dict[int, tuple[int, object]]) -> Iterator[str | bytes]:
    """Yield what an object is made of. Unlike a pickle, that is the same in every process."""
    if isinstance(thing, str | bytes | int | float | None):
        yield repr(thing)
    elif hasattr(thing, "__array__") and not isinstance(thing, type | ModuleType):
        yield from _values(thing)
    elif isinstance(thing, tuple):  # which Python shares or not, as it likes
        yield f"({len(thing)})"
        for part in thing:
            yield from _facts(part, seen)
    elif id(thing) in seen:
        yield f"#{seen[id(thing)][0]}"
    else:
        seen[id(thing)] = len(seen), thing  # which keeps its id from being used again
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
        case type() | FunctionType() | CodeType() | ModuleType():
            return _parts_of_code(thing)
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property():
            return [thing.fget]
        case MethodType():
            return [thing.__self__, thing.__func__]
        case partial():
            return [thing.func, thing.args, thing.keywords]
        case Mapping():
            return list(thing.items())
        case list():
            return thing
        case set() | frozenset():
            return sorted(thing, key=repr)
    if hasattr(thing, "__dict__"):
        return [type(thing), vars(thing) | {"training": None}]  # a module's mode does not matter
    return [re.sub(r"0x\w+", "", repr(thing))]


def _parts_of_code(thing: type | FunctionType | CodeType | ModuleType) -> list[Any]:
    """A library's code counts by its name, and the user's by its content."""
    match thing:
        case ModuleType():
            return [thing.__name__]
        case CodeType():
            return [thing.co_code, thing.co_consts, thing.co_names]
        case type() if _is_a_librarys(thing):
            return [thing.__qualname__]
        case type():
            return [thing.__bases__, {k: v for k, v in vars(thing).items() if _is_a_member(k, v)}]
    names = [name for name in globals_in(thing.__code__) if name in thing.__globals__]
    own = [thing.__code__, [thing.__globals__[name] for name in names]]
    code = [thing.__qualname__] if _is_a_librarys(thing) else own
    cells = inspect.getclosurevars(thing).nonlocals
    return [*code, cells, thing.__defaults__, thing.__kwdefaults__]


def globals_in(code: CodeType) -> Iterator[str]:
    """Yield the global names that a function reads, in its comprehensions and closures too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from globals_in(inner)


def _is_a_member(name: str, value: object) -> bool:
    """Whether a class's attribute is its author's, and not one that Python keeps."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc"))


def _is_a_librarys(thing: type | FunctionType) -> bool:
    package = str(thing.__module__).partition(".")[0]
    is_installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package != "__main__" and (
        is_installed or package in (*_OUR_PACKAGES, *sys.stdlib_module_names)
    )
