"""Commands that run studies."""

import logging
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any, Literal, TypeAlias

import typer

import fedgen_flwr
from clients.protocol.errors import InputError
from fedgen_flwr.cli.options import Json, OutputDir, emit
from fedgen_flwr.report.console import make_console

Engine: TypeAlias = Annotated[
    str, typer.Option(help="local, ray, or the name of a Flower connection.")
]
Nodes: TypeAlias = Annotated[
    int | None, typer.Option(help="Simulated nodes; by default one for each core or GPU.")
]


def _split(words: list[str] | None) -> tuple[str, dict[str, Any]]:
    """Return the word that comes before the pairs, if any, and the pairs."""
    from fedgen_flwr.config.recipes import split_pairs

    words = list(words or ())
    if option := next((word for word in words if word.startswith("--")), ""):
        raise InputError(
            f"There is no option {option}. Keys have no dashes in front, as in R=5 or "
            "output-dir=results; `fedgen keys` lists them."
        )
    first = ""
    if words and "=" not in words[0] and not "".join(words[1:2]).startswith("="):
        first = words.pop(0)
    keys = {key.replace("-", "_"): value for key, value in split_pairs(words).items()}
    if len(keys) < len(words):
        raise InputError(
            "A key is given twice, once with a hyphen and once with an underscore. Give it once."
        )
    return first, keys


def _conduct(
    action: Literal["run", "resume"],
    first: str | None,
    keys: dict[str, Any],
    engine: str,
    nodes: int | None,
    as_json: bool,
) -> None:
    """Call `fedgen_flwr.run` or `resume`, which is imported only once the reporter stands by."""
    from fedgen_flwr.study.reporter import standing_by

    for option in ("engine", "nodes"):
        if option in keys:
            raise InputError(f"{option} is an option, not a key. Write --{option} {keys[option]}.")
    reports_here = engine == "local" and keys.get("report") != "false"
    closing_warnings = logging.getLogger("fedgen.results")
    closing_warnings.disabled = True  # the tables below have them
    try:
        # A user's learner may print.
        with redirect_stdout(sys.stderr), standing_by() if reports_here else nullcontext():
            results = getattr(fedgen_flwr, action)(first, engine=engine, nodes=nodes, **keys)
    except KeyboardInterrupt as interruption:
        print("Interrupted.", *getattr(interruption, "__notes__", ()), file=sys.stderr)
        if as_json:
            emit({"status": "interrupted", "error": ""})
        raise typer.Exit(130) from None
    finally:
        closing_warnings.disabled = False
    print_results(results, as_json)
    if engine not in ("local", "ray"):
        print("That folder is on the SuperLink's machine.", file=sys.stderr)


def print_results(results: "fedgen_flwr.Results", as_json: bool, **options: bool) -> None:
    """Print a study's closing tables, or its summary as JSON."""
    from fedgen_flwr.report.terminal import print_summary

    if as_json:
        emit({"path": results.path, **results.summary})
        return
    summary = results.summary
    if summary.get("headline"):
        summary = summary | {"headline": results.headline_to_print()}
    print_summary(make_console(), results.path, summary, **options)


def _forecast(recipe: str, keys: dict[str, Any], as_json: bool) -> None:
    from fedgen_flwr.config.recipes import Recipe, read_recipe
    from fedgen_flwr.config.sweeps import Keys
    from fedgen_flwr.flower.engines.dry_run import dry_run
    from fedgen_flwr.report.terminal import print_forecast
    from fedgen_flwr.results import migrate

    base = read_recipe(recipe, migrate.recipe) if recipe else Recipe("", Keys({}))
    with redirect_stdout(sys.stderr):
        found = dry_run(base.keys.updated(keys))
    if base.first_model and "init" not in keys:
        found["notes"].append("The recipe trains a first model before this, which is not counted.")
    if as_json:
        emit(found)
    else:
        print_forecast(found)


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE ...]",
            help="A recipe or a TOML file to start from, then the keys to set.",
        ),
    ] = None,
    engine: Engine = "local",
    nodes: Nodes = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the settings and what they would take.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a study. Commas sweep a key: fedgen run R=1,5,10 trials=20

    `fedgen keys` lists the keys, and `fedgen recipes` the recipes.
    """
    recipe, keys = _split(words)
    if dry_run:
        _forecast(recipe, keys, as_json)
    else:
        _conduct("run", recipe or None, keys, engine, nodes, as_json)


def resume(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RESULTS] [KEY=VALUE ...]",
            help="A results folder or its name (by default the latest), then the keys to change.",
        ),
    ] = None,
    engine: Engine = "local",
    nodes: Nodes = None,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Continue a stopped study, or add trials or values: fedgen resume trials=200 R=1,5,10,20"""
    results, keys = _split(words)
    if output_dir:
        keys.setdefault("output_dir", output_dir)
    _conduct("resume", results, keys, engine, nodes, as_json)
