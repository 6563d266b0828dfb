"""Training one job at a time in float32: the reference for every faster trainer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clients.learners.neural.inputs import draw_moves, step_draws
from clients.learners.neural.replica import Replica, generator_of
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Training


@dataclass(frozen=True)
class Feed:
    """A job's shard and batches on the device. Nothing more is copied while it trains.

    For each step there are the shard's rows, their crops if any, and the seed of the dropout.
    """

    x: Tensor
    y: Tensor
    batches: tuple[Tensor, ...]
    moves: tuple[Tensor, ...] | None
    seeds: list[int]

    @classmethod
    def of(cls, job: Job, training: Training, replica: Replica) -> "Feed":
        """Draw a job's steps."""
        batches = job.batches(training.epochs, training.batch_size)
        sizes = [len(batch) for batch in batches]
        draws = [step_draws(job, number) for number in range(len(batches))]
        moves = None
        if training.augment:
            drawn = [draw_moves(rng, size) for (_, rng), size in zip(draws, sizes, strict=True)]
            moves = replica.upload(np.concatenate(drawn)).split(sizes)
        labels = job.shard.y.astype(np.float32 if job.shard.y.dtype.kind == "f" else np.int64)
        x, y, index = map(replica.upload, (job.shard.x, labels, np.concatenate(batches)))
        return cls(x, y, index.split(sizes), moves, [seed for seed, _ in draws])

    def batch(self, number: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return a step's rows, labels and crops, and seed its dropout."""
        generator_of(self.x.device).manual_seed(self.seeds[number])
        index, moves = self.batches[number], self.moves[number] if self.moves else None
        return self.x.index_select(0, index), self.y.index_select(0, index), moves


class Trainer:
    """Trains and scores on one replica, one operation after another."""

    def __init__(self, replica: Replica, training: Training) -> None:
        self.replica, self._training = replica, training

    def train(self, job: Job) -> Array:
        """Return a job's trained model."""
        self.replica.begin(job)
        feed = Feed.of(job, self._training, self.replica)
        for number in range(len(feed.batches)):
            self.replica.step(*feed.batch(number))
        return self.replica.dump()

    @torch.no_grad()
    def predict(self, models: Array, x: Array) -> Array:
        """Return [models, rows, outputs] for stored rows."""
        replica, outputs = self.replica, []
        replica.module.eval()
        # Small batches stay in a CPU's cache; a GPU needs large ones to be busy.
        size = 64 if replica.device.type == "cpu" else 512
        batches = replica.upload(x).split(size)
        for model in models:
            replica.load(model)
            outputs.append(torch.cat([replica.forward(batch) for batch in batches]).cpu().numpy())
        return np.array(outputs, np.float64)
