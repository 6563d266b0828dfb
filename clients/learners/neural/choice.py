"""Which way a module is trained: the key `trainer`. No timing is involved, so results repeat."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from clients.learners.neural.captured import can_capture
from clients.learners.neural.dense import DenseNetwork
from clients.learners.neural.mapped import MappedNetwork
from clients.learners.neural.plain import Trainer
from clients.learners.neural.replica import Replica
from clients.learners.neural.stacked import StackedNetwork, StackTrainer
from clients.learners.neural.tracing import Trace, mixes_rows, trace
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training

_SMALL_STEP = 100_000
"""Up to this many parameters and activations, a step costs more in calls than in arithmetic."""
_TOLERANCE = 0.02
"""Rounding moves a step by far less than this share of its length, and a misread module by more."""


class _UnfitError(Exception):
    """Says why a module cannot be trained in a stack."""


def choose_trainer(
    new_replica: Callable[[], Replica], task: Task, training: Training, device: torch.device
) -> tuple[str, StackTrainer | None]:
    """Return the trainer's name, and the trainer itself if it is one that stacks jobs."""
    wanted = training.trainer
    if wanted == "plain" or (wanted == "auto" and training.local):
        return "plain", None
    if training.local:
        raise InputError(f"trainer={wanted} cannot take your local rule. Leave trainer out.")
    if wanted == "captured":
        if training.optimizer != "sgd":
            raise InputError("trainer=captured takes only optimizer=sgd. Leave trainer out.")
        if not can_capture(device):
            raise InputError(
                "trainer=captured needs PyTorch 2.12. Upgrade it, or leave trainer out."
            )
        return wanted, None
    candidates = ("fused", "side-by-side") if wanted == "auto" else (wanted,)
    for name in candidates:
        try:
            return name, _stack_trainer(name, new_replica, task, training)
        except _UnfitError as error:
            if wanted == name:
                raise InputError(
                    f"trainer={name} cannot train model={training.model!r}: {error}. Leave "
                    "trainer out."
                ) from None
    return "plain", None


def _stack_trainer(
    name: str, new_replica: Callable[[], Replica], task: Task, training: Training
) -> StackTrainer:
    replica = new_replica()
    jobs = _probes(task, replica.dump())
    try:
        x = replica.upload(jobs[0].shard.x)
        in_training = trace(replica, x, training=True)
        network = _network(name, replica, in_training, trace(replica, x, training=False), training)
        pads = not mixes_rows(replica, x)
        trainer = StackTrainer(network, replica, training, in_training, pads=pads)
        _compare(trainer, new_replica(), jobs, training)
    except (_UnfitError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the user's module may raise anything under `vmap`
        raise _UnfitError(f"it fails there ({str(error).partition(chr(10))[0]})") from error
    return trainer


def _network(
    name: str, replica: Replica, in_training: Trace, in_scoring: Trace, training: Training
) -> StackedNetwork:
    if name == "fused":
        if dense := DenseNetwork.of(in_training, in_scoring, replica.tensors):
            return dense
        raise _UnfitError("it is not a plain stack of linear layers, activations and dropout")
    step_values = replica.layout.size + training.batch_size * in_training.values_per_row
    if training.trainer == "auto" and step_values > _SMALL_STEP:
        raise _UnfitError("it is too large to gain")
    return MappedNetwork(replica)


def _probes(task: Task, model: Array) -> list[Job]:
    """Return two jobs of one step each, on random rows and with batches of unequal size."""
    rng, jobs = np.random.default_rng(0), []
    for rows in (7, 5):
        x = task.scaling.mean + task.scaling.deviation * rng.standard_normal((rows, *task.shape))
        x = np.abs(x).clip(0, 1).round() if task.integers else x
        y = rng.integers(task.classes, size=rows) if task.classes else rng.standard_normal(rows)
        jobs.append(Job(model, Shard(x, y), rows, rows, steps=[np.arange(rows)], lr=0.1))
    return jobs


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn TF32 off. Once a user has set the newer of PyTorch's two switches, the older fails."""
    owner: Any = torch.backends.cudnn
    exact: bool | str = False
    name = "allow_tf32"
    if hasattr(owner, "conv"):
        owner, name, exact = owner.conv, "fp32_precision", "ieee"
    before = getattr(owner, name)
    setattr(owner, name, exact)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _compare(trainer: StackTrainer, replica: Replica, jobs: list[Job], training: Training) -> None:
    """Require the plain step's models and outputs."""
    plain, start, x = Trainer(replica, training), jobs[0].model, jobs[0].shard.x
    with exact_convolutions():
        expected = np.array([plain.train(replace(job)) for job in jobs])
        pairs = [
            (trainer.train(jobs) - start, expected - start),
            (trainer.predict(expected, x), plain.predict(expected, x)),
        ]
    for found, wanted in pairs:
        if not np.linalg.norm(found - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise _UnfitError("its step there differs from the plain one")
