"""Commands for a federation of real machines."""

import os
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from fedgen_flwr.cli.options import Command, Json, emit
from fedgen_flwr.report.text import printable

app = typer.Typer(no_args_is_help=True, help="Set up a federation of real machines.")

# The checks say why one of these cannot be read, so Typer must not refuse it first.
SiteFolder: TypeAlias = Annotated[
    Path,
    typer.Option(
        envvar="FEDGEN_FOLDER", readable=False, help="The folder that this site was handed."
    ),
]
Data: TypeAlias = Annotated[
    Path,
    typer.Option(envvar="FEDGEN_DATA", readable=False, help="This site's file or folder of data."),
]


@app.command(cls=Command)
def init(
    folder: Annotated[
        Path, typer.Argument(help="A new folder for the server's and the sites' files.")
    ] = Path("deployment"),
    server: Annotated[
        str, typer.Option(help="The name or address under which sites reach the server.")
    ] = "localhost",
    sites: Annotated[
        str, typer.Option(help="The sites' names, separated by commas.")
    ] = "site-1,site-2,site-3",
    port: Annotated[
        int, typer.Option(help="The port that sites connect to.", min=1, max=65535)
    ] = 9092,
    control_port: Annotated[
        int,
        typer.Option(help="The port on the server's loopback for the operator.", min=1, max=65535),
    ] = 9093,
    connection: Annotated[str, typer.Option(help="The name to give to --engine.")] = "fedgen",
    as_json: Json = False,
) -> None:
    """Write certificates, a key and a folder for each site, and the Flower connection."""
    from clients.protocol.specs import split_names
    from fedgen_flwr.deploy.layout import Deployment

    deployment = Deployment(
        folder.absolute(), server, split_names(sites), port, control_port, connection
    )
    deployment.write()
    if as_json:
        emit(
            {"folder": deployment.folder, "connection": connection, "next": deployment.next_steps()}
        )
    else:
        print(deployment.next_steps())


@app.command(cls=Command)
def check(
    folder: SiteFolder,
    data: Data,
    pairs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE ...]",
            help="The study's keys for reading the data.",
            show_default=False,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """At a site, say whether its data, the server, its key, its clock and its GPU are ready."""
    from fedgen_flwr.config.recipes import split_pairs
    from fedgen_flwr.deploy.readiness import findings

    found = list(findings(folder, _with_file(data), split_pairs(pairs or ())))
    if as_json:
        emit(found)
    else:
        print(printable("\n".join(map(str, found))))
    raise typer.Exit(0 if all(finding.ready for finding in found) else 1)


def _with_file(data: Path) -> Path:
    return data / os.environ.get("FEDGEN_FILE", "") if data.is_dir() else data


@app.command(cls=Command)
def site(
    folder: SiteFolder,
    data: Data,
    port: Annotated[int, typer.Option(help="A free port on this machine's loopback.")] = 9094,
) -> None:
    """Print those checks, and become this site's SuperNode. The site's container runs this."""
    from fedgen_flwr.deploy.readiness import findings, site_settings
    from fedgen_flwr.flower.engines.submit import flower_environment

    data, settings = _with_file(data).absolute(), site_settings(folder)
    for finding in findings(folder, data, {}):  # Flower's own refusals do not say why
        print(printable(str(finding)), flush=True)
    node = {
        "name": settings["FEDGEN_SITE"],
        "data": data,
        "role": settings.get("FEDGEN_ROLE", "train"),
    }
    config = " ".join(f'{key}="{value}"' for key, value in node.items())
    command = [
        "flower-supernode",
        f"--superlink={settings['FEDGEN_SERVER']}",
        f"--root-certificates={folder / 'ca.crt'}",
        f"--auth-supernode-private-key={folder / 'site.key'}",
        f"--port={port}",
        f"--node-config={config} min-rows={settings.get('FEDGEN_MIN_ROWS', 10)}",
    ]
    os.execvpe(command[0], command, flower_environment())


@app.command(cls=Command)
def trial(
    folder: Annotated[Path, typer.Argument(help="A new folder for its files.")] = Path(
        "deployment-trial"
    ),
    build: Annotated[bool, typer.Option(help="Whether to build the images first.")] = True,
) -> None:
    """Try the deployment here: a study at three sites in containers, on built-in data."""
    from fedgen_flwr.deploy.trial import run_trial

    results = run_trial(folder.absolute(), build=build)
    print(printable(f"The containers are stopped. On this machine the results are in {results}."))
