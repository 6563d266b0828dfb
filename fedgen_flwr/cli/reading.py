"""Commands that read the results of studies."""

from typing import Annotated, Any

import typer

import fedgen_flwr
from clients.protocol.errors import InputError
from fedgen_flwr.cli.options import Json, OutputDir, Which, emit
from fedgen_flwr.cli.studies import print_results
from fedgen_flwr.report.console import Block, echo, print_blocks, table


def list_studies(output_dir: OutputDir = "", as_json: Json = False) -> None:
    """List the results folders, oldest first."""
    from fedgen_flwr.config.sweeps import output_directory
    from fedgen_flwr.results.folder import list_folders

    records, rows = [], []
    for folder in list_folders(output_dir):
        try:
            summary: Any = fedgen_flwr.Results(folder.path).summary
        except InputError:
            summary = {"status": "cannot be read; see `fedgen show`"}
        record = {"name": folder.path.name, "path": folder.path}
        for field in ("status", "started", "runs_finished", "runs_planned", "swept"):
            record[field] = summary.get(field)
        records.append(record)
        rows.append(
            {
                "name": folder.path.name,
                "status": summary["status"],
                "runs": f"{record['runs_finished']}/{record['runs_planned']}",
                "swept": ", ".join(summary.get("swept", ())),
            }
        )
    title = f"Studies in {output_directory(output_dir)}"
    if as_json:
        emit(records)
    else:
        print_blocks(
            table(title, rows) or Block(title, ["None yet. Start a study with `fedgen run`."])
        )


def show(
    results: Which = "",
    certificates: Annotated[
        bool, typer.Option("--certificates", help="List every bound on the saved model.")
    ] = False,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Show a study's status and figures, finished or not."""

    found = fedgen_flwr.load(results, output_dir=output_dir)
    is_under_way = not found.summary.get("headline") and len(found.runs)
    if is_under_way and found.runs["population_risk"].count():
        found.summary["headline"] = found.headline()
    if not as_json:
        echo(*found.summary["notes"])
    print_results(found, as_json, certificates=certificates, with_model=True)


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
    from fedgen_flwr.report.paper import studies_block

    found = [fedgen_flwr.load(study, output_dir=output_dir) for study in studies]
    records = fedgen_flwr.compare(*found).to_dict("records")
    if as_json:
        emit(records)
    else:
        print_blocks(studies_block(records, Amounts(found[0].risk_kind)))


def report(
    results: Which = "",
    target: Annotated[
        float | None, typer.Option(help="Count the rounds until the population risk is this.")
    ] = None,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Write report.html and the figures anew."""

    path = fedgen_flwr.load(results, output_dir=output_dir).report(target)
    if as_json:
        emit({"report": path})
    else:
        print(path)


def advise(
    results: Which = "",
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="How far above the best risk is good enough; by default 0.005, or for a "
            "regression 5% of the best."
        ),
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
    from fedgen_flwr.report import advice, blocks, caveats

    found = fedgen_flwr.load(results, output_dir=output_dir)
    rounds = advice.advise(found, tolerance, price_per_round, price_per_megabyte)
    growth, slopes = advice.advise_growth(found.sweep, gap), found.slopes()
    warnings = caveats.cautions(found)
    if not rounds and not growth:
        if {"R", "passes"} & set(found.sweep.keys):
            reason = "Too few values of R or passes have finished alike to compare."
            raise InputError(" ".join([reason, *warnings, "See `fedgen show`."]))
        raise InputError(
            f"{found.path.name} was run at only one value of R, passes, epsilon, K and n. Sweep "
            "one to get advice, as in: fedgen run R=1,2,5,10 trials=20"
        )
    if as_json:
        emit(
            {
                "rounds": list(map(vars, rounds)),
                "growth": growth,
                "slopes": slopes.to_dict("records"),
                "cautions": warnings,
            }
        )
        return
    print_blocks(
        Block("Advice", [one.text for one in rounds]),
        Block("Clients and rows", growth),
        blocks.records_block("Log-log slopes", slopes),
        Block("What this covers", [caveats.coverage(found), *warnings]),
    )
