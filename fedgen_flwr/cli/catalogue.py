"""Commands that list what FedGen offers, and compute bounds and benchmarks."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Annotated, Any, TypeAlias

import typer

from clients.protocol.errors import InputError, listing, suggest
from fedgen_flwr.cli.options import Json, emit
from fedgen_flwr.collisions import require_ours

Name: TypeAlias = Annotated[
    str, typer.Argument(help="Leave it out for a list.", show_default=False)
]
Pairs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE ...]", help="Its arguments.", show_default=False),
]


def _list(title: str, records: Sequence[dict[str, Any]], as_json: bool) -> None:
    from fedgen_flwr.report.blocks import Block
    from fedgen_flwr.report.terminal import make_console, print_block

    if as_json:
        emit(records)
    else:
        rows = [[str(value) for value in record.values()] for record in records]
        print_block(make_console(), Block(title, list(records[0]), rows), len(rows))


def _first_line(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _call(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call with the user's arguments, refusing unknown and missing ones by name."""
    parameters = inspect.signature(function).parameters
    given = {key.replace("-", "_"): value for key, value in arguments.items()}
    takes = f"It takes {listing(parameters) or 'none'}."
    if unknown := [key for key in given if key not in parameters]:
        key = unknown[0]
        raise InputError(f"{name} has no argument {key!r}.{suggest(key, parameters)} {takes}")
    if missing := [
        key for key, p in parameters.items() if p.default is p.empty and key not in given
    ]:
        raise InputError(f"{name} needs {listing(missing)}, as KEY=VALUE. {takes}")
    return function(**given)


def keys(as_json: Json = False) -> None:
    """List the configuration keys."""
    from fedgen_flwr.config.catalogue import DOCUMENTED
    from fedgen_flwr.config.reference import meaning
    from fedgen_flwr.config.sweeps import spell

    records = [
        {
            "key": key,
            "default": field.default if as_json else spell(field.default),
            "meaning": meaning(key),
        }
        for key, field in DOCUMENTED.items()
    ]
    _list("Keys", records, as_json)


def recipes(as_json: Json = False) -> None:
    """List the recipes for the papers' figures."""
    from fedgen_flwr.config.recipes import built_in_recipes, read_recipe

    records = [
        {"name": name, "title": read_recipe(path).title}
        for name, path in built_in_recipes().items()
    ]
    _list("Recipes, for `fedgen run NAME`", records, as_json)


def bound(name: Name = "", pairs: Pairs = None, as_json: Json = False) -> None:
    """Compute a bound: fedgen bound holdout errors=12 N=2000

    Write a list as 1,2,3 and a table as '1,2;3,4'. A name alone explains that bound.
    """
    from fedgen_flwr import bounds  # noqa: F401 (registers the formulas)
    from fedgen_flwr.bounds.base import FORMULAS
    from fedgen_flwr.config.recipes import split_pairs

    if not name:
        records = [
            {
                "name": key,
                "arguments": " ".join(inspect.signature(f).parameters),
                "what": _first_line(f),
            }
            for key, f in FORMULAS.items()
        ]
        _list("Bounds", records, as_json)
        return
    if name not in FORMULAS:
        raise InputError(
            f"There is no bound {name!r}.{suggest(name, FORMULAS)} `fedgen bound` lists the "
            "formulas; certificates come from `fedgen run`."
        )
    function = FORMULAS[name]
    if not pairs and not as_json:
        print(inspect.getdoc(function), end="\n\n")
        print(f"It takes {listing(inspect.signature(function).parameters)}, as KEY=VALUE.")
        print(f"In Python it is fedgen_flwr.bounds.{function.__name__}.")
        return
    depths = {  # how deeply each argument's lists are nested
        k: str(p.annotation).count("Sequence[")
        for k, p in inspect.signature(function).parameters.items()
    }
    arguments = {
        key: _nested(text, depths.get(key, 0)) for key, text in split_pairs(pairs or ()).items()
    }
    result = _call(name, function, arguments)
    if as_json:
        emit({"name": name, **asdict(result)})
        return
    kind = "a number" if result.kind == "number" else "a rate: only its shape means anything"
    print(f"{result.value:.6g}\nThis is {kind}. It concerns {result.bounds}.")
    print("Terms:", ", ".join(f"{term} {value:.6g}" for term, value in result.terms.items()))


def _nested(text: str, depth: int) -> Any:
    """Read a list as '1,2', and a list of lists, of `depth` 2, as '1,2;3,4'. JSON works too."""
    if depth and text.startswith("["):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text  # which the bound refuses by name
    separator = ";" if depth == 2 else ","
    return [_nested(part, depth - 1) for part in text.split(separator)] if depth else text


def bench(name: Name = "", pairs: Pairs = None, as_json: Json = False) -> None:
    """Time FedGen beside a baseline, in the same invocation."""
    from fedgen_flwr.config.recipes import split_pairs

    require_ours("experiments")
    points = {point.name: point for point in entry_points(group="fedgen.benchmarks")}
    if not name:
        _list("Benchmarks", [{"name": key} for key in sorted(points)], as_json)
        return
    if name not in points:
        raise InputError(f"There is no benchmark {name!r}. Choose among {listing(sorted(points))}.")
    try:
        function = points[name].load()
    except ModuleNotFoundError as error:
        raise InputError(
            f"This benchmark needs {error.name}. In FedGen's folder, run: pip install '.[torch]'"
        ) from None
    defaults = {k: p.default for k, p in inspect.signature(function).parameters.items()}
    arguments = {}
    for key, text in split_pairs(pairs or ()).items():
        try:
            arguments[key] = type(defaults.get(key.replace("-", "_"), ""))(text)
        except ValueError:
            raise InputError(f"{key}={text!r} is not allowed. Give a whole number.") from None
    figures = _call(name, function, arguments)
    if as_json:
        emit(figures)
    else:
        records = [
            {"figure": k, "value": f"{v:.4g}" if isinstance(v, float) else v}
            for k, v in figures.items()
        ]
        _list(_first_line(function), records, as_json=False)
