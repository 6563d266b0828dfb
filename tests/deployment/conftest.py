import shutil

import pytest

from fedgen_flwr.deploy.trial import compose_command
from tests.deployment.harness import Federation
from tests.support import patients, site_configs


@pytest.fixture(scope="session")
def tools(need):
    need(compose_command() and shutil.which("nginx"), "Docker Compose and nginx are needed")


@pytest.fixture(scope="module")
def federation(tools, tmp_path_factory):
    """Three sites with a file each."""
    folder = tmp_path_factory.mktemp("federation")
    files = {site["name"]: site["data"] for site in site_configs(patients(), folder)}
    with Federation(folder, files) as running:
        yield running
