"""What would leave a site: a study that is run on its machine alone, through its own exit."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clients.learners.registry import family_of
from clients.protection.policy import read_policy
from clients.protection.records import Records
from clients.protocol.errors import InputError, RunError
from fedgen_flwr.client_app import app
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.deploy.site import SiteFolder
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.server import study_app
from fedgen_flwr.report.watcher import Watcher

_STAND_INS = ("stand-in-1", "stand-in-2", "stand-in-3")


class _Silent(Watcher):
    def note(self, note: object) -> None:
        """The site's log has all that matters here."""


def rehearse(site: SiteFolder, pairs: Mapping[str, str]) -> tuple[list[dict[str, Any]], str]:
    """Return the log of one trial, and why the study would stop, if it would.

    Where a study needs other sites, stand-ins read this site's own file. Nothing is sent or kept.
    """
    own, asked = site.node_config, Keys.parse(pairs)
    site.offer_plugins()
    others = read_policy(Path(str(own["policy"]))).secure_sums
    are_masked = asked.first.secure_sums is True or family_of(asked.first.model).needs_secure_sums
    if not others and (are_masked or own["role"] == "unseen"):
        others = _STAND_INS
    with TemporaryDirectory() as scratch:
        configs = {name: own | {"name": name, "role": "train"} for name in others}
        configs[str(own["name"])] = own
        nodes = [c | {"records": f"{scratch}/{at}"} for at, c in enumerate(configs.values())]
        keys = {"sites": ",".join(configs), "trials": 1, "report": False, "output-dir": scratch}
        records = Records(Path(str(nodes[list(configs).index(str(own["name"]))]["records"])))
        if (ledger := Records(site.records).ledger_file).exists():  # for what the budget has left
            records.folder.mkdir()
            shutil.copy(ledger, records.ledger_file)
        reason = ""
        try:
            LocalGrid(app, map(dict, nodes)).serve(study_app(asked.updated(keys), _Silent()))
        except (InputError, RunError) as error:
            reason = str(error)
        return list(records.entries()) if records.log_file.exists() else [], reason
