"""The batches of many jobs, laid side by side. Each is the batch that its job would get alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from clients.learners.neural.inputs import draw_moves, step_draws
from clients.learners.neural.replica import Replica, generator_of
from clients.learners.neural.tracing import Call
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Training


@dataclass(slots=True)
class Step:
    """One step of the jobs that still have steps to take, which are the first ones.

    Attributes:
        x: [jobs, rows, ...], scaled.
        y, weights: [jobs, rows, 1]. A row that only fills up a short batch has the weight 0.
        masks: For each dropout, [jobs, rows, ...].
    """

    x: Tensor
    y: Tensor
    weights: Tensor
    masks: list[Tensor]


def batch_sizes(job: Job, training: Training) -> tuple[int, ...]:
    """Return the number of rows in each of a job's steps."""
    if job.steps is not None:
        return tuple(len(batch) for batch in job.steps)
    return _epoch_sizes(len(job.shard.y), training.batch_size, training.epochs)


@lru_cache(maxsize=256)
def _epoch_sizes(rows: int, batch_size: int, epochs: int) -> tuple[int, ...]:
    return tuple(min(batch_size, rows - at) for at in range(0, rows, batch_size)) * epochs


class StackedRows:
    """The shards of jobs that are sorted by their number of steps, the most first."""

    def __init__(
        self, jobs: Sequence[Job], replica: Replica, training: Training, dropouts: list[Call]
    ) -> None:
        self._jobs, self._replica, self._dropouts = jobs, replica, dropouts
        self._augment = training.augment
        positions = _positions(jobs, training)
        self._is_real = positions >= 0
        self._sizes = self._is_real.sum(axis=2)

        shards = {id(job.shard): job.shard for job in jobs}
        edges = np.cumsum([0, *(len(shard.y) for shard in shards.values())]).tolist()
        first_row = dict(zip(shards, edges, strict=False))
        firsts = np.array([first_row[id(job.shard)] for job in jobs])
        # A short batch is filled up with its own shard's first row, so no job meets another's.
        self._index = np.maximum(positions, 0) + firsts[:, None]
        self._x = torch.from_numpy(np.concatenate([shard.x for shard in shards.values()]))
        self._x = self._x.to(replica.device)
        if not self._augment:
            self._x = replica.inputs(self._x).contiguous()
        self._y = np.concatenate([shard.y for shard in shards.values()])

    def steps(self, scale: Array) -> Iterator[Step]:
        """Yield the steps. A batch's weights add up to its job's `scale`."""
        shares = (scale / np.maximum(self._sizes, 1)).astype(np.float32)
        label_type = np.float32 if self._y.dtype.kind == "f" else np.int64
        labels = self._y.astype(label_type)[self._index]
        columns = (self._index, labels[..., None], (self._is_real * shares[..., None])[..., None])
        tensors = [torch.from_numpy(column).to(self._replica.device) for column in columns]
        shapes = zip((self._sizes > 0).sum(1).tolist(), self._sizes.max(1).tolist(), strict=True)
        for number, (shape, index, y, weights) in enumerate(zip(shapes, *tensors, strict=True)):
            jobs, rows = shape
            if shape != index.shape:
                index, y, weights = (tensor[:jobs, :rows] for tensor in (index, y, weights))
            x = self._x.index_select(0, index.reshape(-1))
            masks: list[Tensor] = []
            if self._augment or self._dropouts:
                moves, masks = self._draws(number, jobs, rows)
                x = self._replica.inputs(x, moves).contiguous() if self._augment else x
            yield Step(x.view(jobs, rows, *x.shape[1:]), y, weights, masks)

    def _draws(self, number: int, jobs: int, rows: int) -> tuple[Tensor, list[Tensor]]:
        """Return a step's crops, [jobs * rows, 3], and masks: each job's from its own seed."""
        device = self._replica.device
        moves = np.zeros((jobs, rows, 3), np.int64)
        masks = [
            torch.zeros((jobs, rows, *call.result.shape[1:]), device=device)
            for call in self._dropouts
        ]
        for at, size in enumerate(self._sizes[number, :jobs].tolist()):
            seed, rng = step_draws(self._jobs[at], number)
            if self._augment:
                moves[at, :size] = draw_moves(rng, size)
            generator_of(device).manual_seed(seed)
            for mask, call in zip(masks, self._dropouts, strict=True):
                mask[at, :size] = call.mask(size)
        return torch.from_numpy(moves.reshape(-1, 3)).to(device), masks


def _positions(jobs: Sequence[Job], training: Training) -> Array:
    """Return [steps, jobs, rows]: what `Job.batches` gives, and -1 where there is no row."""
    sizes = [batch_sizes(job, training) for job in jobs]
    width = max(max(own, default=1) for own in set(sizes))
    positions = np.full((len(jobs), len(sizes[0]), width), -1)
    for job, own, planned in zip(jobs, sizes, positions, strict=True):
        if job.steps is None:
            by_epoch = planned[: len(own)].reshape(training.epochs, -1)
            by_epoch[:, : len(job.shard.y)] = job.orders(training.epochs)
        else:
            for batch, step in zip(job.steps, planned, strict=False):
                step[: len(batch)] = batch
    return np.ascontiguousarray(positions.swapaxes(0, 1))
