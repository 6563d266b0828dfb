"""Commands that read the results of studies."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, cast

import typer

from clients.protocol.errors import InputError
from fedgen_flwr.cli.options import Json, OutputDir, Which, emit
from fedgen_flwr.cli.studies import print_results


def list_studies(output_dir: OutputDir = "", as_json: Json = False) -> None:
    """List the results folders, oldest first."""
    from fedgen_flwr.config.sweeps import output_directory
    from fedgen_flwr.report.blocks import Block
    from fedgen_flwr.report.terminal import make_console, print_block
    from fedgen_flwr.results.folder import list_folders
    from fedgen_flwr.study.results import Results

    records: list[dict[str, Any]] = []
    for folder in list_folders(output_dir):
        try:
            summary: Mapping[str, object] = Results(folder.path).summary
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


def show(
    results: Which = "",
    certificates: Annotated[
        bool, typer.Option("--certificates", help="List every bound on the saved model.")
    ] = False,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Show a study's status and figures, finished or not."""
    from fedgen_flwr.report.terminal import make_console, say
    from fedgen_flwr.study.results import load

    found = load(results, output_dir=output_dir)
    if (
        not found.summary.get("headline")
        and len(found.runs)
        and found.runs["population_risk"].notna().any()
    ):
        found.summary["headline"] = found.headline()
    if not as_json:
        for note in found.summary["notes"]:
            say(make_console(), note)
    print_results(found, as_json, certificates=certificates)


def compare(
    studies: Annotated[
        list[str],
        typer.Argument(metavar="RESULTS RESULTS ...", help="Results folders or their names."),
    ],
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Put studies side by side, with their differences from the first."""
    from fedgen_flwr.report.amounts import Amounts
    from fedgen_flwr.report.comparisons import studies_block
    from fedgen_flwr.report.terminal import make_console, print_block
    from fedgen_flwr.study import results as study_results

    table = study_results.compare(*studies, output_dir=output_dir)
    records = cast(list[dict[str, Any]], table.to_dict("records"))
    if as_json:
        emit(records)
    else:
        say = Amounts(study_results.load(studies[0], output_dir=output_dir).risk_kind)
        print_block(make_console(), studies_block(records, say), len(records))


def report(
    results: Which = "",
    target: Annotated[
        float | None, typer.Option(help="Count the rounds until the population risk is this.")
    ] = None,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Write report.html and the figures anew."""
    from fedgen_flwr.study.results import load

    path = load(results, output_dir=output_dir).report(target)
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
    """Say how few rounds or how small an epsilon will do, and whether more clients help."""
    from fedgen_flwr.report.advice import advise_growth
    from fedgen_flwr.report.blocks import Block, records_block
    from fedgen_flwr.report.caveats import cautions, coverage
    from fedgen_flwr.report.terminal import make_console, print_block
    from fedgen_flwr.study.results import load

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
            f"{found.path.name} was run at only one value of R, passes, epsilon, K and n. Sweep "
            "one to get advice, as in: fedgen run R=1,2,5,10 trials=20"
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
    print_block(console, Block("Advice", lines=[advice.text for advice in rounds]))
    print_block(console, Block("Clients and rows", lines=growth))
    print_block(console, records_block("Log-log slopes", slopes))
    print_block(console, Block("What this covers", lines=[coverage(found), *warnings]))
