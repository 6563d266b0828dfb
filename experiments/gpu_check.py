"""Check and time every trainer on this machine's GPU, or else its CPU.

    python -m experiments.gpu_check [--quick]

It needs only PyTorch and NumPy, and exits with 1 if a result differs from that of the plain step
on the CPU.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from clients.learners.allocator import claim_process
from clients.learners.clipping import by_group, clipped_sum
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

_BUDGET_SECONDS = 480
_CHECKED_JOBS = 2
_PIXELS = Scaling((120.0,), (60.0,))
_DIGITS, _PHOTOS = Task((28, 28, 1), 10, _PIXELS), Task((32, 32, 3), 10, _PIXELS)
_TABLE, _TOKENS = Task((13,), 2, _PIXELS), Task((12,), 2, integers=True)
_SHARING = (2, 4, 8)
_ANY: tuple[TrainerName, ...] = ("side-by-side", "captured")


@dataclass(frozen=True)
class _Case:
    """A network to check.

    Attributes:
        jobs: How many a round has on a GPU.
        is_private: Whether to check the clipped gradients that `epsilon` needs.
        times_sharing: Whether to time several processes on the one device, as Ray's nodes are.
    """

    name: str
    build: Callable[[], nn.Module]
    task: Task
    batch: int
    jobs: int
    trainers: tuple[TrainerName, ...]
    augment: bool = False
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.9
    is_private: bool = False
    times_sharing: bool = False

    def learner(self, trainer: TrainerName, device: str = "auto") -> NetworkLearner:
        training = Training(
            self.name,
            batch_size=self.batch,
            lr=0.01,
            momentum=self.momentum if self.optimizer == "sgd" else 0.0,
            optimizer=self.optimizer,
            augment=self.augment,
            trainer=trainer,
            device=device,
            weight_decay=0.0,
            omits_frozen_layers=True,
        )
        return NetworkLearner(self.build, self.task, training)


def _new_head() -> nn.Module:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        backbone = nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4), nn.Flatten())
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(64, 10))


def _on_tokens() -> nn.Module:
    return nn.Sequential(nn.Embedding(256, 8), nn.Flatten(), nn.Linear(96, 2))


_CASES = (
    _Case("13-32-2", small_networks.tiny, _TABLE, 16, 100, ("fused", *_ANY), is_private=True),
    _Case("residual", small_networks.Residual, _TABLE, 16, 100, _ANY, is_private=True),
    _Case(
        "Adam", small_networks.tiny, _TABLE, 16, 100, ("fused", "side-by-side"), optimizer="adam"
    ),
    _Case("frozen layers", _new_head, _DIGITS, 16, 16, ("captured",), is_private=True),
    _Case("token ids", _on_tokens, _TOKENS, 16, 100, _ANY, is_private=True),
    _Case("784-200-200-10", small_networks.mcmahan, _DIGITS, 10, 50, ("fused", *_ANY), momentum=0),
    _Case("cnn", partial(networks.cnn, _DIGITS), _DIGITS, 20, 16, _ANY),
    _Case(
        "resnet56",
        partial(networks.resnet56, _PHOTOS),
        _PHOTOS,
        128,
        8,
        _ANY,
        augment=True,
        times_sharing=True,
    ),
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
    """Return how far float32 steps and their mean are from the plain ones, as a share of those.

    A `nudge` moves the learner's first model by that share, as rounding would move its sums.
    """
    start = jobs[0].model
    nudged = start * (1 + nudge * np.random.default_rng(0).standard_normal(len(start), np.float32))
    moved = [replace(job, model=nudged) for job in jobs]
    with exact_convolutions():
        found = np.array(list(learner.train(moved))) - nudged
        wanted = np.array(list(plain.train(jobs))) - start
        one_run, equal = np.zeros(len(jobs), int), np.full(len(jobs), 1 / len(jobs))
        mean = learner.sum_of(moved, one_run, equal) - nudged
    found, wanted = np.vstack([found, mean]), np.vstack([wanted, wanted.mean(axis=0)])
    trained = plain.layout.trained
    return float(np.linalg.norm((found - wanted)[:, trained]) / np.linalg.norm(wanted[:, trained]))


def _private_difference(learner: NetworkLearner, reference: NetworkLearner, job: Job) -> float:
    """Return how far a sum of clipped gradients is from that of plain steps on single rows."""
    x, y, trained = job.shard.x, job.shard.y, reference.layout.trained
    singles = [replace(job, shard=Shard(x[[at]], y[[at]]), lr=1.0) for at in range(len(y))]
    gradients = (job.model - np.array(list(reference.train(singles))))[:, trained]
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    clip = float(np.median(lengths))
    wanted = (gradients / np.maximum(lengths, clip)).sum(axis=0)
    with exact_convolutions():
        found = clipped_sum(
            by_group(learner.row_gradients(job.model, x, y, 0), np.ones(len(y), int)), clip
        )
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def _shared_speed(case: _Case, jobs: list[Job], nodes: int) -> float:
    """Return the rows a second of so many processes together, each training these jobs."""
    spawning = get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(nodes, spawning) as pool:
        work = partial(_seconds_beside_others, case, jobs, manager.Barrier(nodes, timeout=120))
        spans = [future.result() for future in [pool.submit(work) for _ in range(nodes)]]
    return nodes * sum(len(job.shard.y) for job in jobs) / max(spans)


def _seconds_beside_others(case: _Case, jobs: list[Job], barrier: Any) -> float:
    torch.set_num_threads(1)
    learner = case.learner("plain")
    list(learner.train(jobs))
    barrier.wait()
    began = time.perf_counter()
    list(learner.train(jobs))
    return time.perf_counter() - began


def _lines(case: _Case, on_gpu: bool) -> Iterator[str]:
    """Yield the speed and the verdict of each trainer, the plain one first."""
    # Dropout draws other masks on a GPU, so only the GPU's own plain step can be its reference.
    has_dropout = any(isinstance(layer, nn.Dropout) for layer in case.build().modules())
    reference = case.learner("plain", "auto" if has_dropout else "cpu")
    model = reference.initial(np.random.default_rng(0))
    is_small = reference.layout.size < 500_000
    count, steps = (case.jobs, STEPS_BEFORE_CAPTURE + 4) if on_gpu or is_small else (2, 1)
    jobs = _jobs(case, model, count if on_gpu else min(count, 20), steps)
    checked, baseline = _jobs(case, model, _CHECKED_JOBS, 1), 0.0
    # In a deep network, rounding alone flips ReLUs and moves a step by a few per cent.
    limit = max(0.02, 3 * _difference(reference, reference, checked, nudge=1e-6))
    trainers: tuple[TrainerName, ...] = ("plain", *case.trainers)
    for name in trainers:
        try:
            learner = case.learner(name)
            speed = _rows_per_second(learner, jobs[:_CHECKED_JOBS] if name == "plain" else jobs)
            difference = _difference(learner, reference, checked)
        except (InputError, RunError) as error:
            yield f"{name:<13}FAILED: {error}"
            continue
        baseline = baseline or speed
        if name == "plain" and learner.device == reference.device:  # it is the reference
            yield f"{name:<13}{speed:>12,.0f}{1:>9.2f}"
            continue
        # A replay is compared with the eager step when it is captured, and a note tells of a
        # fault. Its difference from float32 is then the cost of bfloat16, and is only shown.
        faults = [note.text for note in learner.take_notes()]
        if not difference < (np.inf if name == "captured" and on_gpu else limit):
            faults.append("its step differs from the plain one.")
        verdict = f"FAILED: {' '.join(faults)}" if faults else "ok"
        yield f"{name:<13}{speed:>12,.0f}{speed / baseline:>9.2f}{difference:>12.1e}  {verdict}"
    if case.is_private:
        difference = _private_difference(case.learner("plain"), reference, checked[0])
        verdict = "ok" if difference < limit else "FAILED: its clipped gradients differ."
        yield f"{'epsilon':<34}{difference:>12.1e}  {verdict}"
    if case.times_sharing:
        for nodes in _SHARING if on_gpu else _SHARING[:1]:
            speed = _shared_speed(case, jobs[:_CHECKED_JOBS], nodes)
            yield f"{f'{nodes} nodes':<13}{speed:>12,.0f}{speed / baseline:>9.2f}"


def main(arguments: Sequence[str]) -> int:
    """Print a line for each network and trainer, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check only the tiny networks")
    cases = _CASES[: 5 if parser.parse_args(arguments).quick else None]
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
                print(f"Stopped after {_BUDGET_SECONDS} seconds. The rest is unchecked.")
                return 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
