"""Commands that list what FedGen offers, and compute bounds and benchmarks."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Annotated, Any, TypeAlias

import typer

from clients.protocol.errors import InputError, listing, suggest
from fedgen_flwr.cli.options import Json, Pairs, emit
from fedgen_flwr.collisions import require_ours
from fedgen_flwr.report.console import print_blocks, table

Name: TypeAlias = Annotated[str, typer.Argument(help="Leave it out for a list.")]


def _list(title: str, records: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        emit(records)
    else:
        print_blocks(table(title, records))


def _first_line(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _call(name: str, function: Callable[..., Any], pairs: list[str] | None) -> Any:
    """Call with the user's arguments, refusing unknown and missing ones by name."""
    from fedgen_flwr.config.recipes import split_pairs

    parameters = inspect.signature(function).parameters
    given = {key.replace("-", "_"): value for key, value in split_pairs(pairs or ()).items()}
    takes = f"It takes {listing(parameters) or 'none'}."
    if unknown := [key for key in given if key not in parameters]:
        key = unknown[0]
        raise InputError(f"{name} has no argument {key!r}.{suggest(key, parameters)} {takes}")
    if missing := [
        key for key, p in parameters.items() if p.default is p.empty and key not in given
    ]:
        raise InputError(f"{name} needs {listing(missing)}, as KEY=VALUE. {takes}")
    return function(**{key: _argument(text, parameters[key]) for key, text in given.items()})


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
    """List the recipes, which `fedgen run NAME` runs, by paper and figure."""
    from fedgen_flwr.config.recipes import built_in_recipes, read_recipe

    records = [
        {"name": name, "title": read_recipe(path).title}
        for name, path in built_in_recipes().items()
    ]
    if as_json:
        emit(records)
        return
    by_source: dict[str, list[dict[str, str]]] = defaultdict(list)
    for record in records:  # a title is 'source: what it runs'
        source, _, title = record["title"].partition(": ")
        by_source[source].append(record | {"title": title})
    print_blocks(*(table(source, own) for source, own in sorted(by_source.items())))


def bound(name: Name = "", pairs: Pairs = None, as_json: Json = False) -> None:
    """Compute a bound: fedgen bound holdout errors=12 N=2000

    Each KEY is one of its arguments. Write a list as 1,2,3 and a table as '1,2;3,4'. A name
    alone explains that bound.
    """
    from fedgen_flwr import bounds  # noqa: F401 (registers the formulas)
    from fedgen_flwr.bounds.base import FORMULAS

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
    parameters = inspect.signature(function).parameters
    if not pairs and not as_json:
        print(
            f"{inspect.getdoc(function)}\n\nIt takes {listing(parameters)}, as KEY=VALUE.\n"
            f"In Python it is fedgen_flwr.bounds.{function.__name__}."
        )
        return
    result = _call(name, function, pairs)
    if as_json:
        emit({"name": name, **asdict(result)})
        return
    kind = "a number" if result.kind == "number" else "a rate: only its shape means anything"
    print(f"{result.value:.6g}\nThis is {kind}. It concerns {result.bounds}.")
    print("Terms:", ", ".join(f"{term} {value:.6g}" for term, value in result.terms.items()))


def _argument(text: str, parameter: inspect.Parameter) -> Any:
    """Read a number, a list as '1,2', or a list of lists as '1,2;3,4'. A bound reads the rest."""
    if parameter.annotation in (int, float):
        try:
            return parameter.annotation(text)
        except ValueError:
            kind = "a whole number" if parameter.annotation is int else "a number"
            raise InputError(f"{parameter.name}={text!r} is not allowed. Give {kind}.") from None
    depth = str(parameter.annotation).count("Sequence[")
    if depth == 2:
        return [row.split(",") for row in text.split(";")]
    return text.split(",") if depth else text


def bench(name: Name = "", pairs: Pairs = None, as_json: Json = False) -> None:
    """Time FedGen beside a baseline, in the same invocation.

    Each KEY is one of its arguments.
    """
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
    figures = _call(name, function, pairs)
    if as_json:
        emit(figures)
    else:
        records = [
            {"figure": k, "value": f"{v:.4g}" if isinstance(v, float) else v}
            for k, v in figures.items()
        ]
        print_blocks(table(_first_line(function), records))
