"""The key `dictionary`: a file in which the user declares what a table's columns hold."""

import math
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

from clients.data.read.decoding import read_toml
from clients.protocol.data import DATE, REGRESSION, Column, DataSpec
from clients.protocol.errors import InputError, as_typed, listing, suggest
from clients.protocol.labels import fold

_ENTRIES = ("usual", "categories", "missing", "unit")
_MOST_BYTES = 10_000_000
_FIRST_DAY = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class Dictionary:
    """`missing` has the codes as that key has them. ε can rest on one that `is_public`."""

    columns: tuple[Column, ...]
    missing: tuple[str, ...]
    is_public: bool


def read_dictionary(file: str | Path) -> Dictionary:
    """Read and check a dictionary."""
    path = Path(file).expanduser()
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"dictionary={str(file)!r} is no file of up to 10 MB. `fedgen dictionary TABLE` prints "
            "a draft of one."
        )
    return _read(path, path.read_bytes())


@lru_cache(maxsize=2)
def _read(path: Path, content: bytes) -> Dictionary:
    """`content` is only there so that an edit is noticed."""
    table = read_toml(path, "Write [name] above each column's lines, and text in straight quotes.")
    is_public = table.pop("public") if isinstance(table.get("public"), bool) else False
    columns, missing = {}, []
    for header, entry in table.items():
        try:
            if (name := fold(header)) in columns:
                raise InputError("it is there twice. Keep one.")
            columns[name] = _column(name, entry)
            missing += [f"{name}={code}" for code in _codes(entry.get("missing", [])) if code]
        except InputError as error:
            raise InputError(f"{path.name}, [{header}]: {error}") from None
    if not columns:
        raise InputError(f"{path.name} has no columns. `fedgen dictionary TABLE` prints a draft.")
    return Dictionary(tuple(columns[name] for name in sorted(columns)), tuple(missing), is_public)


def _column(name: str, entry: Any) -> Column:
    if not isinstance(entry, dict):
        raise InputError("above the first column, only public = true or false may stand.")
    for key in sorted(entry.keys() - set(_ENTRIES)):
        raise InputError(
            f"{key!r} is no entry.{suggest(key, _ENTRIES)} A column has {listing(_ENTRIES)}. "
            'public stands above the first column, and a name with a dot needs quotes: ["a.b"].'
        )
    if ("usual" in entry) == ("categories" in entry):
        raise InputError('give either usual = [low, high] or categories = ["first", "second"].')
    column = Column(name, marks_gaps="missing" in entry, is_declared=True)
    if "categories" in entry:
        return replace(column, kind="category", categories=_categories(entry["categories"]))
    usual, unit = entry["usual"], str(entry.get("unit", ""))
    ends = usual if isinstance(usual, list) else []
    if all(isinstance(end, date) for end in ends):
        ends, unit = [end.toordinal() - _FIRST_DAY for end in ends], DATE
    are_numbers = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
    if not (len(ends) == 2 and are_numbers and ends[0] < ends[1]):
        raise InputError("usual must be two numbers or two dates, the lower first, as in [30, 80].")
    return replace(column, unit=unit, usual=tuple(map(float, ends)))


def _texts(values: Any, entry: str) -> list[str]:
    if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
        raise InputError(f'{entry} must be a list of texts or numbers, such as ["a", 1].')
    return [
        str(value).lower() if isinstance(value, bool) else str(value).strip() for value in values
    ]


def _categories(values: Any) -> tuple[str, ...]:
    names = _texts(values, "categories")
    if not names or not all(names) or len({name.lower() for name in names}) < len(names):
        raise InputError("categories must list each one once, and none may be blank.")
    return tuple(names)


def _codes(values: Any) -> list[str]:
    codes = _texts(values, "missing")
    if any("," in code for code in codes):
        raise InputError("a code for a missing value cannot have a comma. Write 9.9 for 9,9.")
    return codes


def with_dictionary(spec: DataSpec, dictionary: Dictionary, *, reserves: bool) -> DataSpec:
    """Return how to read a table under a dictionary, which must fit the other keys."""
    from clients.data.read.sheets import find_label  # Arrow is slow to import

    if spec.categorical_columns:
        raise InputError(
            "With a dictionary, give such a column categories = [...] there, in place of usual. "
            "Leave out categorical-columns."
        )
    names = [column.name for column in dictionary.columns]
    spec = replace(
        spec,
        dictionary=dictionary.columns,
        label_column=spec.label_column or find_label(names, ""),
        missing=",".join(filter(None, [spec.missing, *dictionary.missing])),
        reserves=reserves,
    )
    label, entry = spec.declared_label, f"[{spec.label_column}]"
    if spec.classes == REGRESSION and not (label and label.usual):
        raise InputError(f"To predict a number, give the dictionary's {entry} a usual range.")
    if spec.classes == "all" and not (label and label.categories):
        raise InputError(
            f"The dictionary has no categories under {entry}. List the label's classes there, the "
            f"positive one last, or in the key classes. To predict a number, set model=linear or "
            f"{as_typed('classes', REGRESSION)}."
        )
    return spec
