"""The folder that `fedgen deploy init` writes, and the Flower connection to go with it."""

import io
import re
import shlex
import tomllib
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from flwr.cli.flower_config import init_flwr_config
from flwr.supercore.utils import get_flwr_home

from clients.protection.policy import TWO_SITES
from clients.protocol.errors import InputError
from fedgen_flwr.deploy.credentials import server_credentials, site_keys
from fedgen_flwr.deploy.first_policy import POLICY_FILE, first_policy
from fedgen_flwr.deploy.proxy import NGINX_CONF

_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"


def check_name(name: str) -> None:
    """Refuse a name that cannot be that of a folder, or stand in a command."""
    if not re.fullmatch(_NAME, name):
        raise InputError(f"The name {name!r} is not allowed. Use letters, digits, '-' and '_'.")


def site_files(
    site: str, address: str, authority: bytes, policy: bytes, role: str = "train"
) -> dict[str, bytes]:
    """Return a new site's folder and its public key, by their paths in the deployment."""
    private, public = site_keys()
    settings = (
        f"FEDGEN_SITE={site}\nFEDGEN_SERVER={address}\n"
        f"# 'unseen' makes this site evaluate only.\nFEDGEN_ROLE={role}\n"
        "# The image. For networks set it to 'site', which has PyTorch.\n"
        "FEDGEN_TARGET=site-small\n"
    )
    return {
        f"server/{site}.pub": public,
        f"sites/{site}/.gitignore": b"*\n",
        f"sites/{site}/ca.crt": authority,
        f"sites/{site}/site.key": private,
        f"sites/{site}/site.env": settings.encode(),
        f"sites/{site}/{POLICY_FILE}": policy,
    }


def write_secrets(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write new files, readable by their owner alone."""
    for name, content in files.items():
        for parent in reversed(Path(name).parents):
            (folder / parent).mkdir(mode=0o700, exist_ok=True)
        (folder / name).touch(mode=0o600, exist_ok=False)
        (folder / name).write_bytes(content)


@dataclass(frozen=True)
class Deployment:
    """A server, the sites that connect to it on `port`, and an operator on its loopback."""

    folder: Path
    server: str
    sites: tuple[str, ...]
    port: int
    control_port: int
    connection: str
    columns: tuple[str, ...]
    group_column: str = ""

    def write(self) -> None:
        """Write everything, readable by its owner alone. Nothing that exists is replaced."""
        with redirect_stdout(io.StringIO()):
            init_flwr_config()
        flower_config = get_flwr_home() / "config.toml"
        self._check(flower_config)
        policy = first_policy(self.sites, self.columns, self.group_column)
        credentials = server_credentials(self.server)
        proxy = NGINX_CONF.substitute(port=self.port, control_port=self.control_port)
        files = {
            ".gitignore": b"*\n",  # which also keeps it out of a Flower bundle
            "server/nginx.conf": proxy.encode(),
            "server/server.env": self._server_environment().encode(),
            **{f"server/{name}": content for name, content in credentials.items()},
        }
        for site in self.sites:
            files |= site_files(site, f"{self.server}:{self.port}", credentials["ca.crt"], policy)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        for name in ("", "state", "results"):
            (self.folder / name).mkdir(mode=0o700)
        write_secrets(self.folder, files)
        connection = {
            "address": f"127.0.0.1:{self.control_port}",
            "root-certificates": str(self.folder / "server/ca.crt"),
        }
        with flower_config.open("a", encoding="utf-8") as config:
            config.write("\n" + tomli_w.dumps({"superlink": {self.connection: connection}}))

    def _check(self, flower_config: Path) -> None:
        if self.folder.exists():
            raise InputError(
                f"{self.folder} exists, and keys are never overwritten. Name a new folder."
            )
        for name in (*self.sites, self.connection):
            check_name(name)
        if not self.sites or len({site.casefold() for site in self.sites}) < len(self.sites):
            raise InputError(
                f"--sites {','.join(self.sites)!r}: name at least one site, and none twice."
            )
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", self.server):
            raise InputError(
                f"--server {self.server!r}: give a host name or an IPv4 address, without a port."
            )
        if self.port == self.control_port:
            raise InputError(
                f"--port and --control-port are both {self.port}. Give two different ones."
            )
        taken = tomllib.loads(flower_config.read_text("utf-8")).get("superlink", {})
        if self.connection in ("local", "ray", "default", *taken):
            raise InputError(
                f"The connection name {self.connection!r} is taken (see {flower_config}). "
                "Choose another with --connection."
            )

    def _server_environment(self) -> str:
        first_three = "".join(
            f"FEDGEN_SITE_{at}={site}\n" for at, site in enumerate(self.sites[:3], 1)
        )
        folder = re.sub(r'[\\"$]', r"\\\g<0>", str(self.folder))  # as Compose reads double quotes
        return (
            f'FEDGEN_FOLDER="{folder}"\n'
            f"FEDGEN_PORT={self.port}\nFEDGEN_CONTROL_PORT={self.control_port}\n"
            f"# For the trial on one machine:\n{first_three}FEDGEN_TARGET=site-small\n"
        )

    def next_steps(self) -> str:
        """Return the commands that come next."""
        folder = shlex.quote(str(self.folder))
        registrations = "\n".join(
            f"     flwr supernode register {folder}/server/{site}.pub {self.connection}"
            for site in self.sites
        )
        low_port = ""
        if self.port < 1024:  # the proxy has no privileges
            low_port = f"     sudo sysctl net.ipv4.ip_unprivileged_port_start={self.port}\n"
        of_two = f"The policies ask for secure sums. {TWO_SITES}\n" if len(self.sites) == 2 else ""
        return f"""\
Wrote {self.folder}. Run the Docker commands in FedGen's folder, as a user other than root.
{of_two}
1. On this machine, start the server and register the sites:
{low_port}     export FEDGEN_USER=$(id -u):$(id -g) no_proxy=$no_proxy,127.0.0.1
     docker compose -f docker/compose.server.yaml \\
       --env-file {folder}/server/server.env up -d --build --wait
{registrations}

2. Hand each site its own folder from {folder}/sites, by a private channel. There, read
   policy.toml in that folder, and then:
     export FEDGEN_USER=$(id -u):$(id -g)
     export FEDGEN_FOLDER=$(realpath THAT_FOLDER) FEDGEN_DATA=$(realpath DATA_FOLDER)
     export FEDGEN_FILE=rows.csv COMPOSE_FILE=docker/compose.site.yaml
     docker compose --env-file $FEDGEN_FOLDER/site.env run --rm --build site fedgen deploy check
     docker compose --env-file $FEDGEN_FOLDER/site.env up -d

3. On this machine, run a study. Its results appear in {folder}/results.
     fedgen run sites={",".join(self.sites)} label-column=LABEL model=logistic \\
       --engine {self.connection}"""
