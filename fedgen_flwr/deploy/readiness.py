"""Is a site ready? The checks of `fedgen deploy check`."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from pathlib import Path
from urllib.request import getproxies

import httpx
from cryptography import x509
from flwr.app import Context, RecordDict
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

from clients.app import configured_node, read_at_site
from clients.data.read import arrays, files
from clients.hardware import GPU_NEEDS, has_gpu_device
from clients.protection.masks import fingerprint, public_key
from clients.protection.policy import TWO_SITES
from clients.protection.site import Site
from clients.protocol.accounting import USUAL_DELTA, epsilon_of
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError, OwnersError, listing
from clients.protocol.labels import fold
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.deploy.site import SiteFolder
from fedgen_flwr.flower.connection import UNKNOWN_KEY

_SECONDS = 5


@dataclass(frozen=True)
class Finding:
    """One check's result. If it is not `ready`, the text has the remedy. None means unsure."""

    subject: str
    ready: bool | None
    text: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "unsure"}[self.ready]
        return f"{verdict:<7}{self.subject:<8}{self.text}"


def findings(site: SiteFolder, keys: Mapping[str, str]) -> Iterator[Finding]:
    """Check the data, the way to the server as far as it leads, the GPU and the policy."""
    context = Context(0, 0, site.node_config, RecordDict(), {})
    try:
        node = configured_node(context)
        policy = _policy(node.site)
    except (InputError, OSError) as error:
        policy = Finding("policy", False, str(error))
    else:
        yield _data(node.site, site.data, keys)
    yield from _server(site)
    yield _gpu()
    yield policy


def _policy(site: Site) -> Finding:
    policy = site.policy
    assert policy
    columns = "Every column may be read; list them to allow fewer"
    if policy.columns != "all":
        columns = f"Only these columns may be read: {listing(policy.columns, 200)}"
    counted = "The limits count rows; if a patient can have several, set group-column"
    if policy.group_column:
        counted = f"The limits count the values of {policy.group_column}"
    own = fingerprint(public_key(site))
    sums = "Secure sums are not required"
    if site.unseen:
        sums = "This site only evaluates, and sends its scores without masks"
    elif policy.secure_sums:
        sums = f"Secure sums are required, among {listing(policy.secure_sums, 100)}"
        if site.name not in policy.secure_sums:
            return Finding("policy", False, f"Add this site, {site.name}, to secure-sums.")
        if len(policy.secure_sums) == 2:
            sums += f". {TWO_SITES.rstrip('.')}"
    noise = "Training needs no noise"
    if policy.has_budget:
        spent = epsilon_of(math.sqrt(site.records.spent()), USUAL_DELTA)
        noise = f"Training needs noise, and has spent epsilon={spent:.3g} of {policy.epsilon:g}"
    if not (policy.revealing_models or policy.has_budget):
        noise = "Only exact regressions may be fitted without noise"
    splits = "A study has one split of the rows"
    if policy.several_splits or site.unseen:
        splits = "A study may have several trials"
    text = f"{columns}. {counted}. {sums}. {noise}. {splits}. This site's fingerprint is {own}."
    return Finding("policy", True, text)


def _data(site: Site, path: Path, keys: Mapping[str, str]) -> Finding:
    spec = data_spec(Keys.parse({**keys, "dataset": path}).settings())
    try:
        return Finding("data", True, _read(site, path, spec, has_study=bool(keys)))
    except OwnersError as error:
        text = error.remedy
    except InputError as error:
        text = str(error)
    except OSError as error:
        text = (
            f"{path} cannot be read ({error.strerror}). Check FEDGEN_DATA, FEDGEN_FILE and who may "
            "read it."
        )
    return Finding("data", False, text)


def _read(site: Site, path: Path, spec: DataSpec, *, has_study: bool) -> str:
    """Say what the data hold. With a study's keys, read them as the study will."""
    has_arrays = path.is_file() and (arrays.is_npz(path) or files.holds_images(path))
    if path.is_file() and not has_arrays:
        _require_listed_columns(site, path, spec)
    if has_study or has_arrays:
        dataset = read_at_site(site, path, spec)
        return " ".join([f"{len(dataset.x):,} rows can be used.", *map(str, dataset.notes)])
    if path.is_dir():
        count = sum(os.access(file, os.R_OK) for file in path.rglob("*") if file.is_file())
        if not count:
            raise InputError(f"{path} has no file that can be read. Check FEDGEN_DATA.")
        return f"{count:,} files can be opened. Add label-column=NAME to read them."
    cells = files.read_sheet(path, spec).cells
    _look_for_identifier(site, path, spec)
    return f"{cells.num_rows:,} rows have the columns {listing(cells.column_names)}."


def _require_listed_columns(site: Site, path: Path, spec: DataSpec) -> None:
    assert site.policy
    listed = () if site.policy.columns == "all" else site.policy.columns
    names = {"", *map(fold, files.read_sheet(path, spec).cells.column_names)}
    if absent := [name for name in (*listed, site.policy.group_column) if fold(name) not in names]:
        raise InputError(f"policy.toml lists {listing(absent)}, which {path.name} lacks.")


def _look_for_identifier(site: Site, path: Path, spec: DataSpec) -> None:
    """Raise what the policy must say of a repeated patient number, whatever the label will be."""
    try:
        read_at_site(site, path, replace(spec, has_label=False))
    except OwnersError:
        raise
    except InputError:  # a study's keys may put that right
        return


def _server(site: SiteFolder) -> Iterator[Finding]:
    address = site.settings["FEDGEN_SERVER"]
    try:
        with closing(site.connection(_SECONDS)) as connection:
            response = connection.ask_about_key()
    except InputError as error:
        yield Finding("server", False, str(error))
        return
    except httpx.TransportError as error:
        remedy = "Check that it is up, and that no firewall closes its port."
        remedy += " If this site reaches it through a proxy, set HTTPS_PROXY."
        if {"https", "all"} & getproxies().keys():
            remedy = (
                "HTTPS_PROXY names a proxy, so check that one first. It must be up and allow this "
                "port, and may need a login, as in http://USER:PASSWORD@HOST:PORT."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = (
                "Use the ca.crt and the address that its operator gave you, and check the date."
            )
        yield Finding(
            "server", False, f"{address} cannot be reached or trusted ({error}). {remedy}"
        )
        return
    if response.is_server_error:
        text = (
            f"The proxy at {address} answers, but the SuperLink does not. Ask for it to be started."
        )
        yield Finding("server", False, text)
        return
    authorities = x509.load_pem_x509_certificates((site.folder / "ca.crt").read_bytes())
    end = max(authority.not_valid_after_utc for authority in authorities)
    text = f"{address} answers, and its certificate is trusted. ca.crt lasts until {end:%Y-%m-%d}."
    yield Finding("server", True, text)
    clock = _clock(response)
    yield clock
    if response.status_code == httpx.codes.BAD_REQUEST:
        yield Finding("key", True, "The server knows this site's key.")
    elif clock.ready:
        yield Finding("key", False, UNKNOWN_KEY)


def _clock(response: httpx.Response) -> Finding:
    # The header is cut to whole seconds.
    ahead = (
        datetime.now(UTC) - parsedate_to_datetime(response.headers["date"])
    ).total_seconds() - 0.5
    is_refused = response.status_code == httpx.codes.UNAUTHORIZED
    if not is_refused and -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE:
        return Finding("clock", True, f"It is within {abs(ahead) + 0.5:.0f} s of the server's.")
    text = (
        f"It is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's. Flower "
        f"answers 401 from {SYSTEM_TIME_TOLERANCE} s ahead or {TIMESTAMP_TOLERANCE} s behind. Turn "
        "on network time on both machines: sudo timedatectl set-ntp true"
    )
    return Finding("clock", False, text)


def _gpu() -> Finding:
    if not has_gpu_device():
        where = "on the CPU" if find_spec("torch") else "linear models only, as it has no PyTorch"
        return Finding("GPU", True, f"There is none. This site trains {where}.")
    try:
        import torch

        train_a_step("cuda")
    except Exception as error:  # drivers and compilers raise errors of every kind
        reason, remedy = str(error).partition("\n")[0], GPU_NEEDS
        if "compiler" in reason:
            remedy = "Install a C compiler, or set TORCH_DISABLE_NATIVE_JIT=1."
        return Finding("GPU", False, f"There is one, but it cannot train ({reason}). {remedy}")
    return Finding(
        "GPU", True, f"PyTorch has trained a step on the {torch.cuda.get_device_name()}."
    )


def train_a_step(device: str) -> None:
    """Take one step of SGD through the kinds of kernel that FedGen's networks use."""
    import torch

    layers = (torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Flatten())
    network = torch.nn.Sequential(*layers, torch.nn.Linear(8, 2)).to(device)
    outputs = network(torch.rand(4, 1, 4, 4, device=device))
    # On a GPU, PyTorch 2.14 compiles a product of inner size 1, which needs a C compiler.
    loss = torch.bmm(outputs[:, :, None], outputs[:, None, :]).mean()
    torch.autograd.backward(loss)
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    loss.item()  # which waits for the device
