"""`fedgen bench rounds`."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import torch

from clients.data.read import sources
from clients.data.split.pool import Pool
from clients.learners.allocator import claim_process
from clients.learners.encoders import Standardise
from clients.protocol.data import DataSpec
from experiments.benchmarks.small_networks import LR, Case, mcmahan, plain_rounds
from fedgen_flwr.config.recipes import Recipe
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines.launch import launch
from fedgen_flwr.report.watcher import Watcher

SYNTHETIC = {
    "dataset": "synthetic-regression",
    "model": "linear",
    "solver": "sgd",
    "n": 20,
    "per-round": 50,
}


class _Clock(Watcher):
    """Notes the CPU time after each exchange."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def progress(self, share: float) -> None:
        self.times.append(time.process_time())


def _our_round(keys: Mapping[str, object], rounds: int) -> float:
    """Return the mean CPU seconds of a study's rounds, but for the first. None is evaluated."""
    clock = _Clock()
    with TemporaryDirectory() as folder:
        common = {"schedule": "epochs", "R": rounds, "evaluate-every": 0, "report": False}
        launch(Recipe("", Keys.parse({**keys, **common, "output-dir": folder})), "local", 1, clock)
    return (clock.times[rounds - 1] - clock.times[0]) / (rounds - 1)


def _their_round(train: Callable[[], object], rounds: int) -> float:
    began = time.process_time()
    train()
    return (time.process_time() - began) / rounds


def _in_turns(rivals: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Return each rival's median milliseconds."""
    taken = [{name: play() for name, play in rivals.items()} for _ in range(turns)]
    return {name: 1000 * statistics.median(turn[name] for turn in taken) for name in rivals}


def _mnist(K: int, n: int, rounds: int, turns: int) -> dict[str, float]:
    pool = Pool(data := sources.load(DataSpec("mnist")), "all")
    assert data.scaling
    rows = pool.train[: K * n]
    x, y = torch.from_numpy(Standardise(data.scaling)(data.x[rows])), torch.from_numpy(pool.y[rows])
    case = Case(mcmahan, (28, 28), 10, K, n, per_round=10, batch=10, trials=1, R=rounds)
    keys = {
        "dataset": "mnist",
        "model": "mlp",
        "K": K,
        "n": n,
        "per-round": 10,
        "lr": LR,
        "device": "cpu",
    }
    rivals = {
        "FedGen": partial(_our_round, keys, rounds),
        "plain": partial(_their_round, partial(plain_rounds, case, x, y), rounds),
    }
    if find_spec("pfl"):
        from experiments.benchmarks.pfl_trial import pfl_trial

        rivals["pfl"] = partial(_their_round, partial(pfl_trial, case, x, y), rounds)
    times = _in_turns(rivals, turns)
    ours = times.pop("FedGen")
    return {f"MNIST K={K}: FedGen ms": ours} | {
        f"MNIST K={K}: speed-up over {name}": theirs / ours for name, theirs in times.items()
    }


def benchmark(rounds: int = 200, turns: int = 5) -> dict[str, float]:
    """A round that draws a few of many clients, in CPU time on one thread."""
    claim_process()
    torch.set_num_threads(1)
    figures = _mnist(5000, 10, rounds, turns) | _mnist(1000, 50, rounds, turns)
    rivals = {
        f"synthetic K={K}: ms": partial(_our_round, SYNTHETIC | {"K": K}, rounds)
        for K in (1000, 100_000)
    }
    times = _in_turns(rivals, turns)
    few, many = times.values()
    return figures | times | {"synthetic: K=100000 over K=1000": many / few}
