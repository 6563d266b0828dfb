"""Runs plan.json's studies without the server's checks, and leaves a file wherever it runs."""

import json
import os
import pickle
from pathlib import Path

from flwr.serverapp import ServerApp

from fedgen_flwr import InputError, client_app

PLAN = json.loads(Path(__file__).with_name("plan.json").read_text())
Path(PLAN["folder"], f"ran at {Path(os.environ['HOME']).name}").touch()
client = client_app.app
server = ServerApp()


def learner(task, training):
    from clients.learners.svm import SVM

    return SVM(task, training)


@server.main()
def main(grid, context):
    from wards import Overhearing

    from fedgen_flwr.config.membership import Membership
    from fedgen_flwr.config.sweeps import Keys
    from fedgen_flwr.flower.connection import shorten_back_off
    from fedgen_flwr.flower.server import study_app
    from fedgen_flwr.report.watcher import Watcher

    shorten_back_off()
    Membership.check_rows = lambda *_, **__: None
    outcomes = []
    for keys in PLAN["studies"]:
        overhearing, watcher, error = Overhearing(grid), Watcher(), ""
        try:
            study_app(Keys.parse(keys), watcher)(overhearing, context)
        except InputError as refusal:
            error = str(refusal)
        outcomes.append(vars(overhearing.heard) | {"error": error, "folder": watcher.folder})
    Path(PLAN["folder"], "heard").write_bytes(pickle.dumps(outcomes))
