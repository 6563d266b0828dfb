"""`fedgen bench mlp`."""

import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import fedgen_flwr
from clients.learners.allocator import claim_process
from experiments.benchmarks import small_networks
from experiments.benchmarks.small_networks import LR, Case, plain_rounds
from experiments.benchmarks.timing import median_seconds

_ALIAS = "benchmark_networks"
"""The key `model` refuses FedGen's own packages, so the networks pose as a user's module."""


CASES = {
    "McMahan": Case(small_networks.mcmahan, (28, 28), 10, 100, 600, 10, batch=10, trials=1),
    "13-32-2": Case(small_networks.tiny, (13,), 2, 20, 160, 20, batch=16, trials=20),
    "residual": Case(small_networks.Residual, (13,), 2, 20, 160, 20, batch=16, trials=20),
}


def _plain_trial(case: Case, x: Tensor, y: Tensor) -> None:
    """Train, and then score all rows."""
    network = plain_rounds(case, x, y)
    with torch.no_grad():
        for batch in x.split(1000):
            network(batch)


def _study(case: Case, data: Path) -> None:
    fedgen_flwr.run(
        dataset=data,
        model=f"{_ALIAS}:{case.network.__name__}",
        K=case.K,
        n=case.n,
        R=case.R,
        schedule="epochs",
        per_round=case.per_round,
        batch_size=case.batch,
        lr=LR,
        trials=case.trials,
        evaluate_every=0,
        metrics="",  # the rivals compute no AUC and no calibration either
        device="cpu",
        report=False,
        output_dir=data.parent,
        nodes=1,
        progress=False,
    )


def _speeds(case: Case, turns: int) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), case.K * case.n * 11 // 10 + 1000
    x = rng.standard_normal((rows, *case.shape), np.float32)
    y = x.reshape(rows, -1)[:, : case.classes].argmax(axis=1)
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    with TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "rows.npz"), x=x, y=y)
        rivals = {
            "FedGen": partial(_study, case, data),
            "plain": partial(_plain_trial, case, *tensors),
        }
        if find_spec("pfl"):
            from experiments.benchmarks.pfl_trial import pfl_trial

            rivals["pfl"] = partial(pfl_trial, case, *tensors)
        seconds = median_seconds(rivals, turns)
    ours = seconds.pop("FedGen")
    return {"FedGen s": ours} | {
        f"speed-up over {name}": case.trials * one_trial / ours
        for name, one_trial in seconds.items()
    }


def benchmark(turns: int = 3) -> dict[str, float]:
    """Whole studies of small networks against a plain PyTorch loop and pfl, on one thread."""
    claim_process()
    sys.modules[_ALIAS] = small_networks
    torch.set_num_threads(1)
    return {
        f"{name}: {figure}": value
        for name, case in CASES.items()
        for figure, value in _speeds(case, turns).items()
    }
