"""Commands for a federation of real machines."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from clients.protocol.data import split_names
from clients.protocol.errors import InputError
from fedgen_flwr.cli.options import Command, Json, Pairs, emit
from fedgen_flwr.report.console import echo

if TYPE_CHECKING:
    from fedgen_flwr.deploy.site import SiteFolder

app = typer.Typer(no_args_is_help=True, help="Set up a federation of real machines.")

# The checks say why one of these cannot be read, so Typer must not refuse it first.
Folder: TypeAlias = Annotated[
    Path,
    typer.Option(
        envvar="FEDGEN_FOLDER", readable=False, help="The folder that this site was handed."
    ),
]
Data: TypeAlias = Annotated[
    Path,
    typer.Option(envvar="FEDGEN_DATA", readable=False, help="This site's file or folder of data."),
]
RecordsFolder: TypeAlias = Annotated[
    Path | None,
    typer.Option(
        envvar="FEDGEN_RECORDS",
        help="Where the site keeps its log and its key for secure sums.",
        show_default="records, in the site's folder",
    ),
]
Columns: TypeAlias = Annotated[
    str, typer.Option(help="The columns that may be read, separated by commas; or `all`.")
]
DictionaryFile: TypeAlias = Annotated[
    Path | None, typer.Option(help="A data dictionary, whose columns may be read too.")
]
GroupColumn: TypeAlias = Annotated[
    str, typer.Option(help="The column that tells patients apart, if they have several rows.")
]
DeploymentFolder: TypeAlias = Annotated[
    Path, typer.Option("--deployment", help="The folder that `fedgen deploy init` wrote.")
]
SiteName: TypeAlias = Annotated[str, typer.Argument(metavar="SITE", help="The site's name.")]
Evaluators: TypeAlias = Annotated[
    str, typer.Option(help="All sites that only evaluate, separated by commas.")
]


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
    columns: Columns = "",
    dictionary: DictionaryFile = None,
    group_column: GroupColumn = "",
    as_json: Json = False,
) -> None:
    """Write certificates, a key, a policy and a folder for each site, and the Flower connection."""
    from fedgen_flwr.deploy.layout import Deployment

    deployment = Deployment(
        folder.absolute(),
        server,
        split_names(sites),
        port,
        control_port,
        connection,
        _allowed(columns, dictionary),
        group_column,
    )
    deployment.write()
    if as_json:
        emit(
            {"folder": deployment.folder, "connection": connection, "next": deployment.next_steps()}
        )
    else:
        print(deployment.next_steps())


def add(
    name: SiteName,
    folder: DeploymentFolder = Path("deployment"),
    columns: Columns = "",
    dictionary: DictionaryFile = None,
    group_column: GroupColumn = "",
    unseen: Evaluators = "",
) -> None:
    """On the running server, write and register a further site."""
    from fedgen_flwr.deploy.changes import ServerFolder

    server, allowed = ServerFolder(folder), _allowed(columns, dictionary)
    echo(server.add_site(name, split_names(unseen), allowed, group_column))


def remove(
    name: SiteName, folder: DeploymentFolder = Path("deployment"), unseen: Evaluators = ""
) -> None:
    """On the running server, stop accepting a site."""
    from fedgen_flwr.deploy.changes import ServerFolder

    echo(ServerFolder(folder).remove_site(name, split_names(unseen)))


def renew(folder: DeploymentFolder = Path("deployment")) -> None:
    """On the server, make a new TLS certificate. The sites keep their keys and policies."""
    from fedgen_flwr.deploy.changes import ServerFolder

    echo(ServerFolder(folder).renew())


def policy(
    folder: Folder,
    sites: Annotated[str, typer.Option(help="All sites that train, separated by commas.")],
    columns: Columns = "",
    dictionary: DictionaryFile = None,
    group_column: GroupColumn = "",
) -> None:
    """At a site whose folder has no policy.toml, write one."""
    from fedgen_flwr.deploy.first_policy import POLICY_FILE, first_policy

    if (path := folder / POLICY_FILE).exists():
        raise InputError(f"{path} exists, and is never overwritten. Edit it.")
    path.write_bytes(first_policy(split_names(sites), _allowed(columns, dictionary), group_column))
    echo(f"Wrote {path}. Read it before you start the site.")


def check(
    folder: Folder,
    data: Data,
    pairs: Pairs = None,
    records: RecordsFolder = None,
    as_json: Json = False,
) -> None:
    """At a site, say whether it is ready. With a study's keys, also show what would leave it."""
    from fedgen_flwr.config.recipes import split_pairs
    from fedgen_flwr.deploy import readiness, rehearsal

    site, keys = _site(folder, data, records), split_pairs(pairs or ())
    found = list(readiness.findings(site, keys))
    can_read = any(finding.subject == "data" and finding.ready for finding in found)
    if keys and can_read:
        found.append(rehearsal.rehearse(site, keys))
    if as_json:
        emit(found)
    else:
        echo(*found)
    raise typer.Exit(1 if any(finding.ready is False for finding in found) else 0)


def _allowed(columns: str, dictionary: Path | None) -> tuple[str, ...]:
    from fedgen_flwr.config.dictionary import read_dictionary

    declared = read_dictionary(dictionary).columns if dictionary else ()
    return (*split_names(columns), *(column.name for column in declared))


def _site(folder: Path, data: Path, records: Path | None) -> "SiteFolder":
    from fedgen_flwr.deploy.site import SiteFolder

    data = data / os.environ.get("FEDGEN_FILE", "") if data.is_dir() else data
    return SiteFolder(
        folder.absolute(), data.absolute(), (records or folder / "records").absolute()
    )


def site(folder: Folder, data: Data, records: RecordsFolder = None) -> None:
    """At a site, print the checks, and then answer the server until stopped."""
    from fedgen_flwr.deploy.readiness import findings
    from fedgen_flwr.deploy.site import run_site

    own = _site(folder, data, records)
    for finding in findings(own, {}):
        echo(finding)
    run_site(own)


def log(folder: Folder, records: RecordsFolder = None, as_json: Json = False) -> None:
    """At a site, say for each study what left it, and what it refused."""
    from clients.protection.records import Records
    from fedgen_flwr.report import site_log

    kept = Records(records or folder / "records")
    accounts = site_log.by_study(kept.entries())
    if as_json:
        emit(accounts)
        return
    for study, found in accounts.items():
        echo(*site_log.heading(study, found), *site_log.lines(found, "left"), "")
    echo(f"{kept.log_file} has every request." if accounts else "No request has come yet.")


def trial(
    folder: Annotated[Path, typer.Argument(help="A new folder for its files.")] = Path(
        "deployment-trial"
    ),
    build: Annotated[bool, typer.Option(help="Whether to build the images first.")] = True,
) -> None:
    """Try the deployment here: a study at three sites in containers, on built-in data."""
    from fedgen_flwr.deploy.trial import run_trial

    results = run_trial(folder.absolute(), build=build)
    first = shlex.quote(str(min(folder.glob("sites/*"))))
    echo(
        f"The containers are stopped. On this machine the results are in {results}.\n"
        f"To see what left a site, run: fedgen deploy log --folder {first}"
    )


for command in (init, add, remove, renew, policy, check, site, log, trial):
    app.command(cls=Command)(command)
