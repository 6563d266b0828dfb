"""Flower's Ray engine behind a private SuperLink, which lives as long as one study."""

import json
import math
import os
import site
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pickle import PicklingError
from tempfile import TemporaryDirectory

import cloudpickle
import tomli_w

from clients.data.caches import cache_directory
from clients.hardware import gpu_count
from clients.protocol.errors import InputError, RunError, listing
from clients.protocol.plugins import OBJECTS_FILE, load_factory
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.flower.engines import cores, nodes_in_memory
from fedgen_flwr.flower.engines.dry_run import nodes_per_gpu
from fedgen_flwr.flower.engines.processes import free_port, owning, wait_for_port
from fedgen_flwr.flower.engines.submit import Submission, flower_environment
from fedgen_flwr.report.watcher import Watcher

_MOST_SHARING = 8
_LIST_MACHINES = """
import json, ray
ray.init()
print(json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))
"""


def federation_config(keys: Keys, nodes: int | None) -> str:
    """Return Flower's resources: as many nodes as fit on the GPUs, or else one for each core."""
    if find_spec("ray") is None:
        raise InputError(
            "--engine ray needs Ray. Run: pip install 'flwr[simulation]', or use --engine local."
        )
    on_cluster = "RAY_ADDRESS" in os.environ
    wants_gpu = any(config.may_use_gpu for config in keys.settings())
    machines = _cluster() if on_cluster else [(cores(), gpu_count() if wants_gpu else 0)]
    gpus = sum(count for _, count in machines) if wants_gpu else 0
    if gpus and keys.first.device.startswith("cuda:"):
        raise InputError(
            f"device={keys.first.device!r}: Ray hands out the GPUs. Set CUDA_VISIBLE_DEVICES "
            "instead."
        )
    all_cpus = sum(count for count, _ in machines)
    sharing = 1
    if gpus and not on_cluster:  # a cluster's cards cannot be tried from here
        most = min(nodes_per_gpu(keys), all_cpus // gpus, nodes_in_memory() // gpus, _MOST_SHARING)
        sharing = max(1, min(most, math.ceil(nodes / gpus)) if nodes else most)
    nodes = nodes or gpus * sharing or all_cpus
    # A worker must fit on one machine, and so must all that share that machine's GPUs.
    if gpus:
        cpus = min(count // min(nodes, own * sharing) for count, own in machines if own)
    else:
        cpus = min(all_cpus // nodes, *(count for count, _ in machines if count))
    # Left alone, Ray counts the cores of a container with a quota differently.
    own_ray = "" if on_cluster else f"init-args-num-gpus={gpus} init-args-num-cpus={all_cpus} "
    # Further nodes take turns. The share is rounded down, or the last worker would not fit.
    share = 1 if sharing == 1 else (999 // sharing) / 1000
    return (
        f"{own_ray}num-supernodes={nodes} client-resources-num-cpus={max(cpus, 1)} "
        f"client-resources-num-gpus={share if gpus else 0:.3f}"
    )


def _cluster() -> list[tuple[int, int]]:
    """Return the cores and GPUs of each machine of the cluster at RAY_ADDRESS."""
    with short_scratch() as home:
        try:
            asked = subprocess.run(
                [sys.executable, "-c", _LIST_MACHINES],
                env=private_environment(Path(home)),
                capture_output=True,
                timeout=60,
                check=True,
            )
        except subprocess.SubprocessError:
            raise InputError(
                f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}. Start it, or "
                "unset that variable."
            ) from None
    machines = json.loads(asked.stdout.splitlines()[-1])
    return [(int(machine.get("CPU", 0)), int(machine.get("GPU", 0))) for machine in machines]


def run_on_ray(
    keys: Keys, watcher: Watcher, label: str, resources: str, objects: list[str]
) -> None:
    """Run a study on Ray, and leave no process behind, nor the file of its Python `objects`."""
    with short_scratch() as home:
        environment = private_environment(Path(home))
        if objects:
            path = Path(home, "objects.pickle")
            path.write_bytes(_pickled(objects))
            # They refer to the modules that this process can import.
            search_path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
            environment |= {OBJECTS_FILE: str(path), "PYTHONPATH": search_path}
        with _superlink(Path(home), environment):
            Submission("private", watcher, environment).run(
                keys, label, ["--federation-config", resources]
            )


def _pickled(references: list[str]) -> bytes:
    factories = {reference: load_factory("plug-in", reference) for reference in references}
    try:
        return cloudpickle.dumps(factories)
    except (TypeError, PicklingError) as error:
        raise InputError(
            f"{listing(references)} cannot be sent to Ray's workers ({error}). Move the code into "
            "a module, or use the local engine."
        ) from None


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
    log = home / "superlink.log"
    with log.open("wb") as output:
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
