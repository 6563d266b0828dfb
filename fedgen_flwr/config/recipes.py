"""Reading keys from recipes and from KEY=VALUE pairs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from clients.data.read.decoding import read_toml
from clients.protocol.errors import InputError, suggest
from fedgen_flwr.collisions import require_ours
from fedgen_flwr.config.sweeps import Keys

Table: TypeAlias = dict[str, Any]
_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d"}


@dataclass(frozen=True)
class Recipe:
    """A study's keys. `first_model` has the keys that differ in a run that trains its start."""

    title: str
    keys: Keys
    first_model: Keys | None = None


def built_in_recipes() -> dict[str, Path]:
    """Return the recipes that ship with FedGen, by name."""
    require_ours("experiments")
    folder = Path(str(resources.files("experiments"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(name: str | Path, upgrade: Callable[[Table], Table] = dict) -> Recipe:
    """Read a TOML file, or the built-in recipe of that name. `upgrade` gets its keys first."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".npz"):
        raise InputError(f"{path.name} holds data, not a recipe. Write dataset={name}.")
    if not path.is_file():
        built_in = built_in_recipes()
        if str(name) not in built_in:
            raise InputError(
                f"{str(name)!r} is neither a file, a recipe nor a KEY=VALUE pair."
                f"{suggest(str(name), built_in)} `fedgen recipes` lists the recipes."
            )
        path = built_in[str(name)]
    table = upgrade(read_toml(path))
    if not table:
        raise InputError(f"{path.name} has no keys. Check that it was saved, or leave it out.")
    title, first_model = table.pop("title", ""), table.pop("first-model", None)
    try:
        if first_model is not None and not isinstance(first_model, dict):
            raise InputError("first-model must be a table of keys. Write it as [first-model].")
        first = None if first_model is None else Keys.parse(first_model)
        return Recipe(str(title), Keys.parse(table), first)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def split_pairs(words: Iterable[str]) -> dict[str, str]:
    """Split KEY=VALUE words. Quotes around a value, which `flwr run` needs, may be left on."""
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise InputError(
                f"{word!r} is not a KEY=VALUE pair. Leave out spaces around '=' and in a sweep "
                "(R=1,2,5), and quote a value that has spaces (classes='1 vs 6')."
            )
        if key in pairs:
            raise InputError(f"{key} is given twice. Give it once, with commas: {key}=a,b.")
        quoted = len(value) > 1 and _QUOTES.get(value[0]) == value[-1]
        pairs[key] = value[1:-1] if quoted else value
    return pairs
