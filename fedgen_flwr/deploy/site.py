"""A site's folder, and the process that serves the server from it."""

import os
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from clients.protection.policy import read_policy
from clients.protocol.errors import InputError, RunError

POLICY_FILE = "policy.toml"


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
            lines = (self.folder / "site.env").read_text("utf-8-sig").splitlines()
        except OSError as error:
            raise InputError(
                f"{self.folder / 'site.env'} cannot be read ({error.strerror}). Name the folder "
                "that this site was handed, and in a container set FEDGEN_USER to its owner."
            ) from None
        pairs = (line.strip().partition("=") for line in lines if line.startswith("FEDGEN_"))
        return {name: os.environ.get(name, value.strip("\"'")) for name, _, value in pairs}

    @property
    def node_config(self) -> dict[str, str | int]:
        """What the ClientApp is told of this site."""
        return {
            "name": self.settings["FEDGEN_SITE"],
            "data": str(self.data),
            "role": self.settings.get("FEDGEN_ROLE", "train"),
            "policy": str(self.folder / self.settings.get("FEDGEN_POLICY", POLICY_FILE)),
            "records": str(self.records),
        }

    def key(self) -> ec.EllipticCurvePrivateKey:
        """Return the key by which the server knows this site."""
        key = load_ssh_private_key((self.folder / "site.key").read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return key

    def offer_plugins(self) -> None:
        """Let the modules in this folder be imported, behind the installed ones."""
        sys.path.append(str(self.folder))


def run_site(site: SiteFolder, port: int) -> None:
    """Serve the server until stopped. `port` is open on loopback, for a health check."""
    from fedgen_flwr.client_app import app
    from fedgen_flwr.flower.fleet import serve

    config = site.node_config
    read_policy(Path(str(config["policy"])))
    site.offer_plugins()
    listener = socket.create_server(("127.0.0.1", port))
    threading.Thread(target=_accept, args=(listener,), daemon=True).start()
    with suppress(KeyboardInterrupt):
        serve(app, config, site.settings["FEDGEN_SERVER"], site.folder / "ca.crt", site.key())
        raise RunError("The connection to the server was lost; the reason is above. Start again.")


def _accept(listener: socket.socket) -> None:
    while True:
        listener.accept()[0].close()
