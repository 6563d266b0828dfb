"""`fedgen bench study`."""

import re
import subprocess
import sys
import time
from pathlib import Path

from threadpoolctl import threadpool_limits

from clients.protocol.errors import RunError
from experiments.benchmarks import baselines
from experiments.benchmarks.commands import cost_of
from fedgen_flwr.flower.engines.ray import private_environment, short_scratch

CLIENTS, ROUNDS = (10, 20, 50), (1, 2, 3, 4, 5, 10, 15)


def _papers_method(dataset: str) -> float:
    """Return the CPU seconds of one trial's training: K=10 is timed at every R, and scaled."""
    x, y = baselines.features(dataset, 1000)
    with threadpool_limits(1):
        began = time.process_time()
        for R in ROUNDS:
            baselines.federate(baselines.fit_by_epoch, x, y, 10, R)
        return (time.process_time() - began) * sum(CLIENTS) / 10


def _stock_flower(dataset: str) -> float:
    """Return the wall seconds of one trial's training: K=20, R=5 is timed, and scaled."""
    K, R = 20, 5
    command = [sys.executable, "-m", "experiments.benchmarks.stock_flower", dataset, str(K), str(R)]
    with short_scratch() as home:
        done = subprocess.run(
            command,
            env=private_environment(Path(home)),
            capture_output=True,
            text=True,
            check=False,
        )
    if not (found := re.search(r"^seconds (\S+)", done.stdout, re.MULTILINE)):
        raise RunError(f"Flower's stock FedAvg failed: {done.stderr[-500:]}")
    return float(found[1]) * sum(CLIENTS) * sum(ROUNDS) / (K * R)


def benchmark(dataset: str = "mnist", trials: int = 100) -> dict[str, float]:
    """The 2,100 runs of figure 2 against the paper's method and Flower's stock FedAvg."""
    data = f"dataset={dataset}"
    study = [
        data,
        f"K={','.join(map(str, CLIENTS))}",
        f"R={','.join(map(str, ROUNDS))}",
        f"trials={trials}",
    ]
    cost_of(data, "R=2")  # decodes the data and compiles the loops, if nothing has yet
    local, one_core = cost_of(*study), cost_of(*study, "--nodes", "1")
    paper = trials * _papers_method(dataset)
    stock = trials * _stock_flower(dataset)
    ray = cost_of(*study, "--engine", "ray")
    ray_start = cost_of("K=1", "R=1", "features=0", "report=false", "--engine", "ray")
    return {
        "runs": trials * len(CLIENTS) * len(ROUNDS),
        "FedGen wall s": local.wall,
        "FedGen CPU s": local.cpu,
        "FedGen peak GB": local.gigabytes,
        "FedGen CPU s, one node": one_core.cpu,
        "paper's method CPU s (from a sample)": paper,
        "speed-up in CPU time": paper / local.cpu,
        "speed-up in CPU time, one node": paper / one_core.cpu,
        "stock FedAvg on Ray wall s (from a sample)": stock,
        "speed-up over stock FedAvg in wall time": stock / local.wall,
        "FedGen on Ray wall s": ray.wall,
        "Ray's start s": ray_start.wall,
        "Ray less its start, over local": (ray.wall - ray_start.wall) / local.wall,
    }
