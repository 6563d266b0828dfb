"""Flower's Ray engine behind a private SuperLink, which lives as long as one study."""

import os
import site
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from clients.data.cache import cache_directory
from clients.protocol.errors import InputError, RunError
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.engines import cores
from fedgen_flwr.engines.processes import free_port, owning, wait_for_port
from fedgen_flwr.engines.submit import Submission, flower_environment
from fedgen_flwr.gpus import gpu_count, may_use_gpu
from fedgen_flwr.watcher import Watcher


def federation_config(keys: Keys, nodes: int | None) -> str:
    """Return Flower's resources: a node for each GPU that the model can use, or else each core."""
    gpus = gpu_count() if may_use_gpu(keys.settings()) else 0
    if gpus and keys.first.device.startswith("cuda:"):
        raise InputError(
            f"device={keys.first.device!r}: Ray hands out the GPUs. Set CUDA_VISIBLE_DEVICES "
            "instead."
        )
    nodes = nodes or gpus or cores()
    cpus = max(1, cores() // min(nodes, gpus or nodes))
    # A whole GPU for each worker, so that more nodes than GPUs take turns and do not crowd one.
    return (
        f"num-supernodes={nodes} client-resources-num-cpus={cpus} "
        f"client-resources-num-gpus={min(gpus, 1):.1f}"
    )


def run_on_ray(keys: Keys, watcher: Watcher, label: str, resources: str) -> None:
    """Run a study on Ray, and leave no process behind."""
    if find_spec("ray") is None:
        raise InputError(
            "--engine ray needs Ray. Run: pip install 'flwr[simulation]', or use --engine local."
        )
    with short_scratch() as home:
        environment = private_environment(Path(home))
        with _superlink(Path(home), environment):
            Submission("private", watcher, environment).run(
                keys, label, ["--federation-config", resources]
            )


def short_scratch() -> "TemporaryDirectory[str]":
    """Return a scratch folder. Ray's socket paths must be short, so TMPDIR may be too deep."""
    parent = "/tmp" if os.name == "posix" else None
    return TemporaryDirectory(prefix="fedgen-", dir=parent, ignore_cleanup_errors=True)


def private_environment(home: Path) -> dict[str, str]:
    """Return an environment that keeps Flower and Ray on loopback, and their files in `home`."""
    # Ray asks cloud metadata addresses at start-up unless this file is in the home folder, so
    # the engine gets a home of its own, and whatever lives in the real one is named explicitly.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = {
        "PYTHONUSERBASE": site.getuserbase(),
        "MPLCONFIGDIR": str(user_cache / "matplotlib"),
        **flower_environment(),
        "XDG_CACHE_HOME": str(user_cache),
        "FEDGEN_CACHE_DIR": str(cache_directory()),
        "FEDGEN_OUTPUT_DIR": str(output_directory()),
        "HOME": str(home),
        "FLWR_HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    if data_dir := os.environ.get("FEDGEN_DATA_DIR"):
        environment["FEDGEN_DATA_DIR"] = str(Path(data_dir).expanduser().absolute())
    if "RAY_ADDRESS" in environment:  # the user's own cluster, whose sockets are where it put them
        del environment["RAY_TMPDIR"]
    else:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too: keep to loopback
    return environment


@contextmanager
def _superlink(home: Path, environment: dict[str, str]) -> Iterator[None]:
    port = free_port()
    connections = {
        "default": "private",
        "private": {"address": f"127.0.0.1:{port}", "insecure": True},
    }
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
    command = [
        "flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1",
        "--port", str(port), "--disable-runtime-dependency-installation",
    ]  # fmt: skip
    with (log := home / "superlink.log").open("wb") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with owning(process, home):
        if not wait_for_port(port, process):
            raise RunError(
                f"Flower's SuperLink did not start: {log.read_text(errors='replace')[-600:]}"
            )
        yield
