"""Commands for a federation of real machines."""

from pathlib import Path
from typing import Annotated

import typer

from fedgen_flwr.cli.options import Command, Json, emit

app = typer.Typer(no_args_is_help=True, help="Set up a federation of real machines.")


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
