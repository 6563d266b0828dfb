"""A site's folder, and the process that serves the server from it."""

import os
import ssl
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from clients.protection.policy import read_policy
from clients.protocol.errors import InputError, RunError
from fedgen_flwr.deploy.first_policy import POLICY_FILE
from fedgen_flwr.flower.connection import Connection, StudyEndedError

_HEALTH_FILE = "online"


def read_variables(path: Path) -> dict[str, str]:
    """Return FedGen's variables in a file of the kind that Compose takes as --env-file."""
    lines = path.read_text("utf-8-sig").splitlines()
    pairs = (line.strip().partition("=") for line in lines if line.startswith("FEDGEN_"))
    return {name: value.strip("\"'") for name, _, value in pairs}


@dataclass(frozen=True)
class SiteFolder:
    """The folder that a site was handed, its data, and where it keeps its records."""

    folder: Path
    data: Path
    records: Path

    @cached_property
    def settings(self) -> dict[str, str]:
        """The variables of site.env. The environment overrides them, as in Compose."""
        try:
            found = read_variables(self.folder / "site.env")
        except OSError as error:
            raise InputError(
                f"{self.folder / 'site.env'} cannot be read ({error.strerror}). Name the folder "
                "that this site was handed, and in a container set FEDGEN_USER to its owner."
            ) from None
        return {name: os.environ.get(name, value) for name, value in found.items()}

    @property
    def node_config(self) -> dict[str, Any]:
        """What the ClientApp is told of this site."""
        return {
            "name": self.settings["FEDGEN_SITE"],
            "data": str(self.data),
            "role": self.settings.get("FEDGEN_ROLE", "train"),
            "policy": str(self.folder / self.settings.get("FEDGEN_POLICY", POLICY_FILE)),
            "records": str(self.records),
        }

    def connection(self, timeout: float) -> Connection:
        """Return a connection to the server, whose calls wait `timeout` seconds for an answer."""
        try:
            key = load_ssh_private_key((self.folder / "site.key").read_bytes(), None)
            trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        except (OSError, ValueError) as error:
            raise InputError(f"{self.folder} is not whole ({error}). Ask for it again.") from None
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        try:
            return Connection(self.settings["FEDGEN_SERVER"], trust, key, timeout)
        except (ImportError, ValueError, httpx.InvalidURL):  # as for a SOCKS proxy
            raise InputError(
                "The proxy in HTTPS_PROXY or ALL_PROXY cannot be used. Give one as http://HOST:PORT."
            ) from None

    def offer_plugins(self) -> None:
        """Let the modules in this folder be imported, behind the installed ones."""
        sys.path.append(str(self.folder))


def run_site(site: SiteFolder) -> None:
    """Serve the server until stopped. Each heartbeat touches a file, for a health check."""
    from fedgen_flwr.client_app import app
    from fedgen_flwr.flower.fleet import serve

    config = site.node_config
    read_policy(Path(config["policy"]))
    site.offer_plugins()
    site.records.mkdir(mode=0o700, parents=True, exist_ok=True)
    health = site.records / _HEALTH_FILE
    with suppress(KeyboardInterrupt), closing(site.connection(timeout=30)) as connection:
        try:
            with connection.online(on_heartbeat=health.touch):
                serve(app, config, connection)
        except (httpx.HTTPError, StudyEndedError) as error:
            raise RunError(
                f"The server refused a call ({str(error) or 'HTTP 403'}). Run `fedgen deploy "
                "check`, and see that the server and this site have the same release."
            ) from None
