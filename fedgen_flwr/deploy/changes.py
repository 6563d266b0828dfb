"""Changing a deployment that is in use: its sites, and its certificate. No site's files change."""

import json
import os
import shlex
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_ssh_public_key
from flwr.proto import control_pb2
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from clients.protection.policy import DIFFERENCE, FEWEST_PARTIES, TWO_SITES
from clients.protocol.errors import InputError, listing
from fedgen_flwr.deploy.credentials import VALID_DAYS, server_credentials
from fedgen_flwr.deploy.first_policy import first_policy
from fedgen_flwr.deploy.layout import check_name, site_files, write_secrets
from fedgen_flwr.deploy.site import read_variables
from fedgen_flwr.flower.engines.submit import no_proxy_for_loopback


class ServerFolder:
    """The folder that `fedgen deploy init` wrote. Each change returns what to do next."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._server = self._folder / "server"
        if not (self._server / "server.env").is_file():
            raise InputError(
                f"{self._folder} is not a folder that `fedgen deploy init` wrote. Name that one "
                "with --deployment."
            )
        self._settings = read_variables(self._server / "server.env")
        self._sites = sorted(path.stem for path in self._server.glob("*.pub"))
        certificate = x509.load_pem_x509_certificate((self._server / "server.pem").read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        self._host = str(names.value[0].value)

    def add_site(
        self, site: str, evaluators: Sequence[str], columns: Sequence[str], group_column: str
    ) -> str:
        """Write and register a new site. `evaluators` are the sites that do not train."""
        check_name(site)
        own = self._folder / "sites" / site
        if site.casefold() in map(str.casefold, self._sites):
            raise InputError(f"There is a site {site!r} already. Choose another name.")
        if own.exists():
            raise InputError(
                f"{own} exists, and is never overwritten. To admit that site again, move the "
                "folder away. The site should keep its records, which hold its log and its budget."
            )
        trainers = self._trainers([*self._sites, site], evaluators)
        policy = first_policy(trainers, columns, group_column)
        if site in trainers:
            policy = f"# This site joins later than the others. {DIFFERENCE}\n\n".encode() + policy
        address = f"{self._host}:{self._settings['FEDGEN_PORT']}"
        authority = (self._server / "ca.crt").read_bytes()
        files = site_files(
            site, address, authority, policy, "train" if site in trainers else "unseen"
        )
        with self._control() as control:
            key = _as_registered(files[f"server/{site}.pub"])
            control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key))
        write_secrets(self._folder, files)
        done = (
            f"Wrote {own}, and registered its key. Hand it to {site} by a private channel. The "
            "site starts as the others did."
        )
        return f"{done}\n\n{_new_list(site, trainers)}" if site in trainers else done

    def remove_site(self, site: str, evaluators: Sequence[str]) -> str:
        """Have the server refuse a site's key from now on."""
        if site not in self._sites:
            raise InputError(
                f"There is no site {site!r}. The sites are {listing(self._sites, 100)}."
            )
        trainers = self._trainers(self._sites, evaluators)
        public = self._server / f"{site}.pub"
        key = _as_registered(public.read_bytes())
        with self._control() as control:
            for node in control.ListNodes(control_pb2.ListNodesRequest()).nodes_info:
                if node.public_key == key and not node.unregistered_at:
                    control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node.node_id))
        public.unlink()
        done = f"The server no longer accepts {site}. That site's own files and log are untouched."
        if site not in trainers:
            return done
        return f"{done}\n\n{_new_list(site, [name for name in trainers if name != site])}"

    def renew(self) -> str:
        """Make a new authority and certificate. The old authority's key was never kept."""
        credentials = server_credentials(self._host)
        known = x509.load_pem_x509_certificates((self._server / "ca.crt").read_bytes())
        # With the last authority beside the new one, a site connects before and after the restart.
        credentials["ca.crt"] += known[0].public_bytes(Encoding.PEM)
        # In place, since a running container holds on to the file that it has mounted.
        for name, content in credentials.items():
            (self._server / name).write_bytes(content)
        settings = shlex.quote(str(self._server / "server.env"))
        return f"""\
Wrote a certificate that lasts {VALID_DAYS} days. The server uses the old one until it restarts.

1. Have each site replace ca.crt in its folder by {self._server / "ca.crt"}.
   The file is no secret, but a site must be sure that it comes from you.

2. When all have it and no study runs, restart the server. The sites then connect again.
     docker compose -f docker/compose.server.yaml \\
       --env-file {settings} up -d --force-recreate --wait"""

    def _trainers(self, sites: Sequence[str], evaluators: Sequence[str]) -> list[str]:
        if unknown := [name for name in evaluators if name not in sites]:
            raise InputError(f"--unseen has {unknown[0]!r}. The sites are {listing(sites, 100)}.")
        for settings in self._folder.glob("sites/*/site.env"):
            if read_variables(settings).get("FEDGEN_ROLE") == "unseen":
                evaluators = [*evaluators, settings.parent.name]
        return sorted(set(sites) - set(evaluators))

    @contextmanager
    def _control(self) -> Iterator[ControlHttpClient]:
        os.environ.update(no_proxy_for_loopback())
        trust = ssl.create_default_context(cafile=self._server / "ca.crt")
        address = f"127.0.0.1:{self._settings['FEDGEN_CONTROL_PORT']}"
        try:
            with ControlHttpClient(f"https://{address}", verify=trust) as client:
                yield client
        except httpx.HTTPError as error:
            raise InputError(
                f"The SuperLink at {address} did not take the change ({error}), and nothing has "
                "changed. Run this on the server's machine, while the server is up."
            ) from None


def _as_registered(public_key: bytes) -> bytes:
    key = load_ssh_public_key(public_key)
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return public_key_to_bytes(key)


def _new_list(site: str, trainers: list[str]) -> str:
    tell = f"Tell {site}'s owner this before the next study: {DIFFERENCE}"
    if len(trainers) < FEWEST_PARTIES:
        return f"{tell}\n\nOne site cannot mask its sums. Add another before the next study."
    of_two = f"\n{TWO_SITES}" if len(trainers) == 2 else ""
    return f"""\
{tell}

Each other site refuses the new list until its owner accepts it, with this line in policy.toml:
    secure-sums = {json.dumps(trainers)}{of_two}"""
