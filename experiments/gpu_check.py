"""Check and time every trainer on this machine's GPU, or else its CPU.

    python -m experiments.gpu_check [--quick]

It needs only PyTorch and NumPy, and exits with 1 if a trainer differs from the plain step.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from clients.learners.allocator import claim_process
from clients.learners.neural import networks
from clients.learners.neural.captured import STEPS_BEFORE_CAPTURE
from clients.learners.neural.choice import exact_convolutions
from clients.learners.neural.learner import NetworkLearner, choose_device
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, RunError
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, TrainerName, Training
from experiments.benchmarks import small_networks

_BUDGET_SECONDS = 240
_CHECKED_JOBS = 2
_PIXELS = Scaling((120.0,), (60.0,))
_DIGITS, _PHOTOS = Task((28, 28, 1), 10, _PIXELS), Task((32, 32, 3), 10, _PIXELS)
_TABLE = Task((13,), 2, _PIXELS)
_ANY: tuple[TrainerName, ...] = ("side-by-side", "captured")


@dataclass(frozen=True)
class _Case:
    """`jobs` is how many a round has on a GPU."""

    name: str
    build: Callable[[], nn.Module]
    task: Task
    batch: int
    jobs: int
    trainers: tuple[TrainerName, ...]
    augment: bool = False


_CASES = (
    _Case("13-32-2", small_networks.tiny, _TABLE, 16, 100, ("fused", *_ANY)),
    _Case("residual", small_networks.Residual, _TABLE, 16, 100, _ANY),
    _Case("784-200-200-10", small_networks.mcmahan, _DIGITS, 10, 50, ("fused", *_ANY)),
    _Case("cnn", partial(networks.cnn, _DIGITS), _DIGITS, 20, 16, _ANY),
    _Case("resnet56", partial(networks.resnet56, _PHOTOS), _PHOTOS, 128, 8, _ANY, augment=True),
)


def _jobs(case: _Case, model: Array, count: int, steps: int) -> list[Job]:
    rng, rows = np.random.default_rng(0), case.batch * steps
    x = rng.integers(0, 256, (count, rows, *case.task.shape), np.uint8)
    shards = [Shard(own, rng.integers(case.task.classes, size=rows)) for own in x]
    return [Job(model, shard, seed, rows, lr=0.01) for seed, shard in enumerate(shards)]


def _rows_per_second(learner: NetworkLearner, jobs: list[Job]) -> float:
    list(learner.train(jobs))  # warms up, and captures
    began = time.perf_counter()
    list(learner.train(jobs))
    return sum(len(job.shard.y) for job in jobs) / (time.perf_counter() - began)


def _difference(
    learner: NetworkLearner, plain: NetworkLearner, jobs: list[Job], nudge: float = 0
) -> float:
    """Return how far one float32 step is from the plain one, as a share of that step's length.

    A `nudge` moves the learner's first model by that share, as rounding would move its sums.
    """
    start = jobs[0].model
    nudged = start * (1 + nudge * np.random.default_rng(0).standard_normal(len(start), np.float32))
    with exact_convolutions():
        found = np.array(list(learner.train([replace(job, model=nudged) for job in jobs]))) - nudged
        wanted = np.array(list(plain.train(jobs))) - start
    trained = plain.layout.trained
    return float(np.linalg.norm((found - wanted)[:, trained]) / np.linalg.norm(wanted[:, trained]))


def _lines(case: _Case, on_gpu: bool) -> Iterator[str]:
    """Yield the speed and the verdict of each trainer, the plain one first."""
    training = Training(
        case.name, batch_size=case.batch, lr=0.01, momentum=0.9, augment=case.augment
    )
    plain = NetworkLearner(case.build, case.task, replace(training, trainer="plain"))
    model = plain.initial(np.random.default_rng(0))
    is_small = plain.layout.size < 500_000
    count, steps = (case.jobs, STEPS_BEFORE_CAPTURE + 4) if on_gpu or is_small else (2, 1)
    jobs = _jobs(case, model, count if on_gpu else min(count, 20), steps)
    baseline = _rows_per_second(plain, jobs[:_CHECKED_JOBS])
    yield f"{'plain':<13}{baseline:>12,.0f}{1:>9.2f}"
    checked = _jobs(case, model, _CHECKED_JOBS, 1)
    # In a deep network, rounding alone flips ReLUs and moves a step by a few per cent.
    limit = max(0.02, 3 * _difference(plain, plain, checked, nudge=1e-6))
    for name in case.trainers:
        try:
            learner = NetworkLearner(case.build, case.task, replace(training, trainer=name))
            speed = _rows_per_second(learner, jobs)
            difference = _difference(learner, plain, checked)
        except (InputError, RunError) as error:
            yield f"{name:<13}FAILED: {error}"
            continue
        # A replay is compared with the eager step when it is captured, and a note tells of a
        # fault. Its difference from float32 is then the cost of bfloat16, and is only shown.
        faults = [note.text for note in learner.take_notes()]
        if not difference < (np.inf if name == "captured" and on_gpu else limit):
            faults.append("its step differs from the plain one.")
        verdict = f"FAILED: {' '.join(faults)}" if faults else "ok"
        yield f"{name:<13}{speed:>12,.0f}{speed / baseline:>9.2f}{difference:>12.1e}  {verdict}"


def main(arguments: Sequence[str]) -> int:
    """Print a line for each network and trainer, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check only the two tiny networks")
    cases = _CASES[: 2 if parser.parse_args(arguments).quick else None]
    claim_process()
    device, began, failed = choose_device("auto"), time.monotonic(), False
    on_gpu = device.type == "cuda"
    print(f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, PyTorch {torch.__version__}")
    print(f"{'network':<16}{'trainer':<13}{'rows/s':>12}{'speed-up':>9}{'difference':>12}")
    for case in cases:
        for line in _lines(case, on_gpu):
            print(f"{case.name:<16}{line}", flush=True)
            failed |= "FAILED" in line
            if time.monotonic() - began > _BUDGET_SECONDS:
                print(f"Stopped after {_BUDGET_SECONDS} seconds. Any other trainer is unchecked.")
                return 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
