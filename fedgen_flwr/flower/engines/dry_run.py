"""Planning a study on one local node, without training it or writing anything."""

from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from clients.app import build_app, configured_node
from clients.protocol.errors import InputError
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.study.forecast import forecast
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.recorder import RecordedStudy
from strategies.federation import Federation


def dry_run(keys: Keys) -> dict[str, Any]:
    """Return what the study would take, or refuse it as a real run would."""
    if keys.first.sites or keys.first.resume:
        raise InputError(
            "--dry-run plans a new study on this machine's data. Leave out sites and resume."
        )
    study, server, found = RecordedStudy(keys, Watcher()), ServerApp(), {}

    @server.main()
    def plan(grid: Grid, context: Context) -> None:
        federation = Federation(grid, study.timeouts, Watcher().note)
        found.update(forecast(Planner(keys, federation, timed=True)))

    LocalGrid.simulating(build_app(configured_node), 1).serve(server)
    return found
