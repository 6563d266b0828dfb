import contextlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

# Before Flower, Ray or the hub's client is imported: keep them on loopback and out of the real
# home. Without ray_bootstrap_config.yaml, Ray asks cloud metadata addresses.
_HOME = Path(tempfile.mkdtemp(prefix="fedgen-tests-"))
(_HOME / "ray_bootstrap_config.yaml").write_text("{}")
for _name in ("RAY_ADDRESS", "FLWR_HOME", "FEDGEN_CACHE_DIR", "XDG_CACHE_HOME", "HF_HOME"):
    os.environ.pop(_name, None)
os.environ.update(
    HOME=str(_HOME),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)
# Only the tests that ask for `real_data` may find it.
_REAL_DATA = os.environ.pop("FEDGEN_DATA_DIR", None) or os.environ.get("FEDGEN_TEST_DATA", "")
os.environ["FEDGEN_TEST_DATA"] = _REAL_DATA and str(Path(_REAL_DATA).absolute())

try:
    from hypothesis import settings
except ImportError:  # a bare GPU machine runs the tests that need none
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    """The default output-dir."""
    monkeypatch.setenv("FEDGEN_OUTPUT_DIR", str(tmp_path / "out"))
    return tmp_path / "out"


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """A site syncs its log and its ledger at every message, which no test here can see."""
    connect = sqlite3.connect

    def without_syncing(*arguments, **options):
        connection = connect(*arguments, **options)
        with contextlib.suppress(sqlite3.DatabaseError):  # a damaged file is for the site to report
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA journal_mode = MEMORY")
        return connection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(sqlite3, "connect", without_syncing)
        yield


def skip_unless(available, reason):
    """Skip for want of something that CI provides, and so fail there."""
    if not available:
        (pytest.fail if os.environ.get("FEDGEN_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need():
    return skip_unless


@pytest.fixture(scope="session")
def real_data():
    if not os.environ["FEDGEN_TEST_DATA"]:
        pytest.skip("FEDGEN_DATA_DIR is not set")
    return Path(os.environ["FEDGEN_TEST_DATA"])


@pytest.fixture
def smooth_networks(monkeypatch):
    """Put SiLU in place of ReLU, for tests that compare two ways of training closely.

    From about one start in 15, rounding puts an input of a ReLU on either side of zero, and two
    correct loops then end 1e-2 apart. Which starts do so depends on the processor.
    """
    from torch import Tensor
    from torch.nn import functional

    monkeypatch.setattr(functional, "relu", lambda x, **_: functional.silu(x))
    monkeypatch.setattr(Tensor, "relu_", functional.silu)
