"""Commands that run studies and read their results."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from clients.protocol.errors import InputError
from fedgen_flwr.cli.options import Json, OutputDir, Which, emit

if TYPE_CHECKING:
    from fedgen_flwr.study_results import Results

Engine: TypeAlias = Annotated[
    str, typer.Option(help="local, ray, or the name of a Flower connection.")
]
Nodes: TypeAlias = Annotated[
    int | None, typer.Option(help="Simulated nodes; by default one for each core or GPU.")
]


def _split(words: list[str] | None) -> tuple[str, dict[str, Any]]:
    """Return the word that comes before the pairs, if any, and the pairs."""
    from fedgen_flwr.config.recipes import split_pairs
    from fedgen_flwr.config.sweeps import canonical

    words = list(words or ())
    if option := next((word for word in words if word.startswith("--")), ""):
        raise InputError(
            f"There is no option {option}. Keys have no dashes in front, as in R=5 or "
            "output-dir=results; `fedgen keys` lists them."
        )
    first = (
        words.pop(0)
        if words and "=" not in words[0] and not "".join(words[1:2]).startswith("=")
        else ""
    )
    pairs = split_pairs(words)
    if len({canonical(key) for key in pairs}) < len(pairs):
        raise InputError(
            "A key is given twice, once with a hyphen and once with an underscore. Give it once."
        )
    return first, {key.replace("-", "_"): value for key, value in pairs.items()}


def _conduct(
    action: Any,
    first: str | None,
    keys: dict[str, Any],
    engine: str,
    nodes: int | None,
    as_json: bool,
) -> None:
    closing_warnings = logging.getLogger("fedgen.results")
    closing_warnings.disabled = True  # the tables below have them
    try:
        with redirect_stdout(sys.stderr):  # a user's learner may print
            results = action(first, engine=engine, nodes=nodes, **keys)
    except KeyboardInterrupt:
        print("Interrupted. `fedgen resume` goes on from the last checkpoint.", file=sys.stderr)
        if as_json:
            emit({"status": "interrupted", "error": ""})
        raise typer.Exit(130) from None
    finally:
        closing_warnings.disabled = False
    _print(results, as_json)
    if engine not in ("local", "ray"):
        print("That folder is on the SuperLink's machine.", file=sys.stderr)


def _print(results: "Results", as_json: bool) -> None:
    from fedgen_flwr.report.terminal import make_console, print_summary

    if as_json:
        emit({"path": results.path, **results.summary})
    else:
        print_summary(make_console(), results.path, results.summary)


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE ...]",
            help="A recipe or a TOML file to start from, then the keys to set.",
            show_default=False,
        ),
    ] = None,
    engine: Engine = "local",
    nodes: Nodes = None,
    as_json: Json = False,
) -> None:
    """Run a study. Commas sweep a key: fedgen run R=1,5,10 trials=20

    `fedgen keys` lists the keys, and `fedgen recipes` the recipes.
    """
    recipe, keys = _split(words)
    from fedgen_flwr import api

    _conduct(api.run, recipe or None, keys, engine, nodes, as_json)


def resume(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RESULTS] [KEY=VALUE ...]",
            help="A results folder or its name (by default the latest), then the keys to change.",
            show_default=False,
        ),
    ] = None,
    engine: Engine = "local",
    nodes: Nodes = None,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Continue a stopped study, or add trials to one: fedgen resume trials=200"""
    results, keys = _split(words)
    from fedgen_flwr import api

    _conduct(
        api.resume,
        results,
        ({"output_dir": output_dir} if output_dir else {}) | keys,
        engine,
        nodes,
        as_json,
    )


def list_studies(output_dir: OutputDir = "", as_json: Json = False) -> None:
    """List the results folders, oldest first."""
    from fedgen_flwr.config.sweeps import output_directory
    from fedgen_flwr.report.blocks import Block
    from fedgen_flwr.report.terminal import make_console, print_block
    from fedgen_flwr.results.folder import list_folders
    from fedgen_flwr.study_results import Results

    records: list[dict[str, Any]] = []
    for folder in list_folders(output_dir):
        try:
            summary = Results(folder.path).summary
        except InputError:
            summary = {"status": "cannot be read; see `fedgen show`"}
        fields = ("status", "started", "runs_finished", "runs_planned", "swept")
        records.append(
            {"name": folder.path.name, "path": folder.path}
            | {name: summary.get(name) for name in fields}
        )
    if as_json:
        emit(records)
        return
    rows = [
        [
            str(r["name"]),
            str(r["status"]),
            f"{r['runs_finished']}/{r['runs_planned']}",
            ", ".join(r["swept"] or ()),
        ]
        for r in records
    ]
    lines = [] if rows else ["None yet. Start a study with `fedgen run`."]
    block = Block(
        f"Studies in {output_directory(output_dir)}",
        ["name", "status", "runs", "swept"],
        rows,
        lines,
    )
    print_block(make_console(), block, len(rows))


def show(results: Which = "", output_dir: OutputDir = "", as_json: Json = False) -> None:
    """Show a study's status and figures, finished or not."""
    from fedgen_flwr.report.terminal import make_console, say
    from fedgen_flwr.study_results import load

    found = load(results, output_dir=output_dir)
    if (
        not found.summary.get("headline")
        and len(found.runs)
        and found.runs["population_risk"].notna().any()
    ):
        found.summary["headline"] = found.headline()
    for note in () if as_json else found.summary["notes"]:
        say(make_console(), note)
    _print(found, as_json)


def report(results: Which = "", output_dir: OutputDir = "", as_json: Json = False) -> None:
    """Write report.html and the figures anew."""
    from fedgen_flwr.study_results import load

    path = load(results, output_dir=output_dir).report()
    if as_json:
        emit({"report": path})
    else:
        print(path)


def advise(
    results: Which = "",
    tolerance: Annotated[
        float | None,
        typer.Option(help="How far above the best risk is good enough; by default 0.005."),
    ] = None,
    price_per_round: Annotated[
        float, typer.Option(help="What a round costs, in units of risk.")
    ] = 0.0,
    price_per_megabyte: Annotated[
        float, typer.Option(help="What a megabyte costs, in units of risk.")
    ] = 0.0,
    gap: Annotated[
        float | None, typer.Option(help="Ask how many clients bring the gap down to this.")
    ] = None,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Say how few rounds are enough, and whether more clients or more rows help more."""
    from fedgen_flwr.analysis.caveats import cautions, coverage
    from fedgen_flwr.analysis.rates import advise_growth
    from fedgen_flwr.report.blocks import Block, records_block
    from fedgen_flwr.report.terminal import make_console, print_block
    from fedgen_flwr.study_results import load

    found = load(results, output_dir=output_dir)
    rounds = found.advise(
        tolerance, price_per_round=price_per_round, price_per_megabyte=price_per_megabyte
    )
    growth, slopes = advise_growth(found.sweep, gap), found.slopes().to_dict("records")
    warnings = cautions(found)
    if not rounds and not growth and {"R", "passes"} & set(found.sweep.keys):
        raise InputError(
            " ".join(["Too few values of R or passes have finished alike to compare.", *warnings])
            + " See `fedgen show`."
        )
    if not rounds and not growth:
        raise InputError(
            f"{found.path.name} was run at only one value of R, passes, K and n. Sweep one of them "
            "to get advice, as in: fedgen run R=1,2,5,10 trials=20"
        )
    if as_json:
        emit(
            {
                "rounds": [asdict(a) for a in rounds],
                "growth": growth,
                "slopes": slopes,
                "cautions": warnings,
            }
        )
        return
    console = make_console()
    print_block(console, Block("Rounds", lines=[advice.text for advice in rounds]))
    print_block(console, Block("Clients and rows", lines=growth))
    print_block(console, records_block("Log-log slopes", slopes))
    print_block(console, Block("What this covers", lines=[coverage(found), *warnings]))
