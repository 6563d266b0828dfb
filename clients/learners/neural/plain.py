"""Training one job at a time in float32: the reference for every faster trainer."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from clients.learners.neural.inputs import draw_moves, step_draws
from clients.learners.neural.replica import Replica, generator_of
from clients.protocol.arrays import Array
from clients.protocol.errors import Note
from clients.protocol.job import Job

StepRows: TypeAlias = tuple[Tensor, Tensor, Tensor | None]
"""A step's stored rows, their labels, and their crops if there are any."""
_CACHED_VALUES = 64 * 3 * 32 * 32


def feed(job: Job, replica: Replica) -> Iterator[StepRows]:
    """Yield each step's rows, with its dropout seeded. All is copied to the device at the start."""
    batches = job.batches(replica.training.epochs, replica.training.batch_size)
    sizes = [len(batch) for batch in batches]
    draws = [step_draws(job, number) for number in range(len(batches))]
    moves: Sequence[Tensor | None] = [None] * len(batches)
    if replica.training.augment:
        drawn = [draw_moves(rng, size) for (_, rng), size in zip(draws, sizes, strict=True)]
        moves = replica.upload(np.concatenate(drawn)).split(sizes)
    x, y = replica.upload(job.shard.x), replica.upload_labels(job.shard.y)
    indices = replica.upload(np.concatenate(batches)).split(sizes)
    for (seed, _), index, crops in zip(draws, indices, moves, strict=True):
        generator_of(replica.device).manual_seed(seed)
        yield x.index_select(0, index), y.index_select(0, index), crops


class Trainer:
    """Trains and scores on one replica, one operation after another.

    Attributes:
        name: The value of the key `trainer` that chooses it.
        notes: What the user should be told.
    """

    name = "plain"
    notes: Sequence[Note] = ()

    def __init__(self, replica: Replica) -> None:
        self.replica = replica

    def train(self, jobs: list[Job]) -> Array:
        """Return the trained models, [jobs, parameters]."""
        models = np.empty((len(jobs), self.replica.layout.size))
        for group, trained in self.trained(jobs):
            models[group] = trained.numpy(force=True)
        return models

    def sum_trained(self, jobs: list[Job], runs: Array, weights: Array) -> Array:
        """Return the weighted sum of each run's trained models, [runs, parameters].

        `runs` [jobs] counts from 0. Only the sums leave the device.
        """
        replica = self.replica
        shape = runs.max() + 1, replica.layout.size
        sums = torch.zeros(shape, dtype=torch.float64, device=replica.device)
        for group, trained in self.trained(jobs):
            own = np.unique(runs[group])
            shares = np.where(own[:, None] == runs[group], weights[group], 0.0)
            sums[replica.upload(own)] += replica.upload(shares) @ trained.double()
        return sums.numpy(force=True)

    def trained(self, jobs: list[Job]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the positions of some jobs, and their trained flat models on the device."""
        for at, job in enumerate(jobs):
            self.replica.begin(job)
            for rows in feed(job, self.replica):
                self.replica.step(*rows)
            yield [at], self.replica.flat()[None]

    @torch.no_grad()
    def predict(self, models: Array, x: Array) -> Array:
        """Return [models, rows, outputs] for stored rows."""
        replica, outputs = self.replica, []
        replica.module.eval()
        # Small batches stay in a CPU's cache; a GPU needs large ones to be busy.
        size = min(max(4, _CACHED_VALUES // x[0].size), 64) if replica.device.type == "cpu" else 512
        batches = replica.upload(x).split(size)
        for model in models:
            replica.load(model)
            outputs.append(torch.cat([replica.forward(batch) for batch in batches]).cpu().numpy())
        return np.array(outputs, np.float64)
