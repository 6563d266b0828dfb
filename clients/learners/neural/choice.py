"""Which way a module is trained: the key `trainer`. No timing is involved, so results repeat."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from clients.learners.neural.captured import CapturedTrainer, lower_precision
from clients.learners.neural.dense import dense_network
from clients.learners.neural.fused import FusedTrainer
from clients.learners.neural.mapped import MappedNetwork
from clients.learners.neural.plain import Trainer
from clients.learners.neural.replica import Replica
from clients.learners.neural.stacked import StackTrainer
from clients.learners.neural.tracing import mixes_rows, trace
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task

_SMALL_STEP = 100_000
"""Up to this many parameters and activations, a step costs more in calls than in arithmetic."""
_TOLERANCE = 0.02
"""Rounding moves a step by far less than this share of its length, and a misread module by more."""


class _UnfitError(Exception):
    """Says why a module cannot be trained in a stack."""


def choose_trainer(plain: Trainer, new_replica: Callable[[], Replica], task: Task) -> Trainer:
    """Return the trainer that the key asks for; under `auto`, the fastest that fits the module."""
    training, device = plain.replica.training, plain.replica.device
    wanted = training.trainer
    if wanted == "plain" or (wanted == "auto" and training.local):
        return plain
    if training.local:
        raise InputError(f"trainer={wanted} cannot take your local rule. Leave trainer out.")
    if wanted == "captured":
        if training.optimizer != "sgd":
            raise InputError("trainer=captured takes only optimizer=sgd. Leave trainer out.")
        # Before that release all graphs share one dropout seed, and a failed capture lingers.
        if device.type == "cuda" and torch.__version__ < "2.12":
            raise InputError(
                "trainer=captured needs PyTorch 2.12. Upgrade it, or leave trainer out."
            )
        return CapturedTrainer(plain.replica, new_replica, lower_precision(task, device))
    candidates = ("fused", "side-by-side") if wanted == "auto" else (wanted,)
    for name in candidates:
        try:
            return _stack_trainer(name, new_replica, task)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's module may raise anything under `vmap`
            if name != wanted:
                continue
            reason = str(error).partition("\n")[0]
            if not isinstance(error, _UnfitError):
                reason = f"it fails there ({reason})"
            raise InputError(
                f"trainer={name} cannot train model={training.model!r}: {reason}. "
                "Leave trainer out."
            ) from None
    return plain


def _stack_trainer(name: str, new_replica: Callable[[], Replica], task: Task) -> StackTrainer:
    """Return a trainer that stacks jobs, once it has given the plain step's models and outputs."""
    replica = new_replica()
    start, training = replica.dump(), replica.training
    jobs = _probes(task, start)
    rows = jobs[0].shard.x
    x = replica.upload(rows)
    in_training = trace(replica, x, training=True)
    network = dense_network(replica, x) if name == "fused" else MappedNetwork(replica)
    if network is None:
        raise _UnfitError("it is not a plain stack of linear layers, activations and dropout")
    step_values = replica.layout.size + training.batch_size * in_training.values_per_row
    if name == "side-by-side" and training.trainer == "auto" and step_values > _SMALL_STEP:
        raise _UnfitError("it is too large to gain")

    kind: Callable[..., StackTrainer] = FusedTrainer if name == "fused" else StackTrainer
    trainer = kind(replica, network, in_training, not mixes_rows(replica, x), name)
    plain = Trainer(new_replica())  # the probes must leave no trace in a module that trains later
    with exact_convolutions():
        expected = plain.train(jobs)
        pairs = [
            (trainer.train(jobs) - start, expected - start),
            (trainer.predict(expected, rows), plain.predict(expected, rows)),
        ]
    for found, wanted in pairs:
        if not np.linalg.norm(found - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise _UnfitError("its step there differs from the plain one")
    return trainer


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
