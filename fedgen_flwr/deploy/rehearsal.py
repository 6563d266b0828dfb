"""What would leave a site: a study that is run on its machine alone, through its own exit."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from clients.learners.registry import family_of
from clients.protection.policy import Policy, read_policy
from clients.protection.records import Records
from clients.protocol.errors import InputError, RunError
from fedgen_flwr.client_app import app
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.deploy.readiness import Finding
from fedgen_flwr.deploy.site import SiteFolder
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.server import study_app
from fedgen_flwr.report import site_log
from fedgen_flwr.report.watcher import Watcher

_USUAL_OTHERS = 3
_ALLOWED = "The policy allows it. It was rehearsed here, and nothing was sent."
_UNSURE = (
    "The policy refused nothing, but the rehearsal stopped early. The other sites are played by "
    "copies of this site's file, so the real study may get further. The reason was:"
)


class _Silent(Watcher):
    def note(self, note: object) -> None:
        """The site's log has all that matters here."""


def rehearse(site: SiteFolder, pairs: Mapping[str, str]) -> Finding:
    """Run one trial, and say what would leave. Stand-ins for other sites read this site's file.

    Nothing is sent or kept.
    """
    asked, name = Keys.parse(pairs), site.node_config["name"]
    policy = read_policy(Path(site.node_config["policy"]))
    trains = site.node_config["role"] == "train"
    trials = asked.first.trials if trains and not policy.several_splits else 1  # to be refused
    site.offer_plugins()
    with TemporaryDirectory() as scratch:
        nodes = _nodes(site, policy, asked, Path(scratch))
        records = Records(Path(nodes[0]["records"]))
        records.folder.mkdir()
        if (ledger := Records(site.records).ledger_file).exists():  # for what the budget has left
            shutil.copy(ledger, records.ledger_file)
        sites = ",".join(node["name"] for node in nodes)
        keys = {"sites": sites, "trials": trials, "report": False, "output-dir": scratch}
        reason = ""
        try:
            LocalGrid(app, nodes).serve(study_app(asked.updated(keys), _Silent()))
        except (InputError, RunError) as error:
            reason = str(error)
        entries = list(records.entries())
    is_allowed: bool | None = not reason
    verdict = reason or _ALLOWED
    if refusals := [entry["refused"] for entry in entries if "refused" in entry]:
        is_allowed, verdict = False, refusals[0]
    elif reason and len(nodes) > 1 and entries and repr(name) not in reason:
        is_allowed, verdict = None, f"{_UNSURE} {reason}"
    # These depend on the stand-ins, and on a key that is made for the rehearsal.
    account = site_log.account(entries)
    account.update(fingerprints=[], own_figures=[])
    if site_log.PUBLIC_KEY in account["texts"]:
        account["texts"][site_log.PUBLIC_KEY] = ["the one whose fingerprint is above"]
    return Finding(
        "study", is_allowed, "\n".join([verdict, *site_log.lines(account, "would leave")])
    )


def _nodes(site: SiteFolder, policy: Policy, asked: Keys, scratch: Path) -> list[dict[str, Any]]:
    """Return the configurations of this site, and then of its stand-ins."""
    own = site.node_config
    trains = own["role"] == "train"
    are_masked = asked.first.secure_sums is True or family_of(asked.first.model).needs_secure_sums
    others = len(set(policy.secure_sums) - {own["name"]})
    if not others and (are_masked or not trains):
        others = _USUAL_OTHERS
    stand_ins = [f"stand-in-{number}" for number in range(1, others + 1)]
    if policy.secure_sums:
        parties = [own["name"], *stand_ins] if trains else stand_ins
        policy = policy.model_copy(update={"secure_sums": parties if len(parties) > 1 else []})
    # Only this site's own limits are to stop the study.
    lenient = {"min_rows": 1, "epsilon": math.inf, "revealing_models": True, "several_splits": True}
    stand_in = own | {"role": "train", "policy": _saved(policy, lenient, scratch / "lenient.toml")}
    nodes = [own | {"policy": _saved(policy, {}, scratch / "policy.toml")}]
    nodes += [stand_in | {"name": name} for name in stand_ins]
    return [node | {"records": str(scratch / str(at))} for at, node in enumerate(nodes)]


def _saved(policy: Policy, changes: Mapping[str, Any], path: Path) -> str:
    entries = policy.model_copy(update=changes).model_dump(by_alias=True, warnings=False)
    path.write_text(tomli_w.dumps(entries), "utf-8")
    return str(path)
