import pytest
from flwr.app import Message

import fedgen_flwr
from clients.protection.records import Records
from clients.protocol import wire
from fedgen_flwr import client_app
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.server import study_app
from fedgen_flwr.report.watcher import Watcher
from tests.support import site_configs
from tests.wards import AT_SITES, Overhearing


class Sites:
    """Nodes in this process that each have a file and a policy."""

    def __init__(self, folder):
        self.folder = folder

    def hold(self, table, policy=(), **extra):
        configs = site_configs(table, self.folder, dict(policy), **extra)
        self.grid = LocalGrid(client_app.app, configs)
        return self

    def study(self, **keys):
        grid, watcher = Overhearing(self.grid), Watcher()
        self.heard = grid.heard
        study_app(Keys.parse(AT_SITES | keys), watcher)(grid, None)
        return fedgen_flwr.load(watcher.folder)

    def ask_north(self, request):
        north = min(self.grid.get_node_ids())
        message = Message(wire.to_content(request), north, wire.message_type(request))
        return wire.from_content(self.grid.send_and_receive([message])[0].content)

    def log(self, site="north"):
        return list(Records(self.folder / site).entries())


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)
