"""`fedgen deploy trial`: the server and three sites in containers here, for one study."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from clients.protocol.errors import InputError, RunError
from fedgen_flwr.deploy.example_tables import example_tables
from fedgen_flwr.deploy.layout import Deployment
from fedgen_flwr.flower.engines.processes import free_port
from fedgen_flwr.flower.engines.submit import flower_environment

_COMPOSE_FILE = Path("docker/compose.trial.yaml")


def compose_command() -> list[str]:
    """Return how Docker Compose is called here; nothing if it is not installed."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            asked = subprocess.run([*command, "version"], capture_output=True, check=False)
            if not asked.returncode:
                return command
    return []


def run_trial(folder: Path, *, build: bool) -> Path:
    """Follow the manual's steps on the tutorial's synthetic patients, and return the results."""
    if not _COMPOSE_FILE.is_file():
        raise InputError(f"{_COMPOSE_FILE} is not here. Run this in FedGen's folder.")
    if not (compose := compose_command()):
        raise InputError("Docker Compose is not installed. Install it, with Docker or Podman.")
    tables = dict(list(example_tables()["patients.csv"].groupby("site"))[:3])
    sites = tuple(map(str, tables))
    # A Flower home of its own, so that the trial leaves no connection in the user's.
    home = {"FLWR_HOME": tempfile.mkdtemp()}
    with mock.patch.dict(os.environ, home):
        columns = tuple(tables[sites[0]].columns.drop("site"))
        Deployment(folder, "127.0.0.1", sites, free_port(), free_port(), "trial", columns).write()
    data = folder / "data"
    data.mkdir()
    for site, table in tables.items():
        table.drop(columns="site").to_csv(data / f"{site}.csv", index=False)
        (folder / "sites" / str(site) / "records").mkdir(mode=0o700)
    environment = flower_environment() | home
    environment |= {"FEDGEN_USER": f"{os.getuid()}:{os.getgid()}", "FEDGEN_DATA": str(data)}

    def call(*command: str | Path) -> None:
        if subprocess.run(command, env=environment, check=False).returncode:
            raise RunError(f"`{' '.join(map(str, command))}` failed; its message is above.")

    compose += ["-f", str(_COMPOSE_FILE), "--env-file", str(folder / "server/server.env")]
    up = [*compose, "up", "--detach", "--build" if build else "--no-build"]
    try:
        call(*up, "--wait", "superlink", "studies", "proxy")
        for site in sites:
            call("flwr", "supernode", "register", folder / f"server/{site}.pub", "trial")
        call(*up)
        keys = [f"sites={','.join(sites)}", "label-column=disease", "model=logistic", "name=trial"]
        call("fedgen", "run", *keys, "--engine", "trial")
    finally:
        subprocess.run([*compose, "down", "--volumes"], env=environment, check=False)
        shutil.rmtree(home["FLWR_HOME"], ignore_errors=True)
    return folder / "results/trial"
