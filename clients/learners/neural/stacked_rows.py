"""The batches of many jobs, laid side by side. Each is the batch that its job would get alone."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clients.learners.neural.inputs import draw_moves, step_draws
from clients.learners.neural.replica import Replica, generator_of
from clients.learners.neural.tracing import Call
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Training


class Step(NamedTuple):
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

    def slope_at(self, outputs: Tensor) -> Tensor:
        """Differentiate the cross-entropy, or half the squared error, with each row's weight."""
        if self.y.is_floating_point():
            return (outputs - self.y) * self.weights
        return outputs.softmax(2).mul_(self.weights).scatter_add_(2, self.y, -self.weights)


def batch_sizes(job: Job, training: Training) -> tuple[int, ...]:
    """Return the number of rows in each of a job's steps."""
    if job.steps is not None:
        return tuple(map(len, job.steps))
    return _epoch_sizes(len(job.shard.y), training.batch_size, training.epochs)


@lru_cache(maxsize=256)
def _epoch_sizes(rows: int, batch_size: int, epochs: int) -> tuple[int, ...]:
    return tuple(min(batch_size, rows - at) for at in range(0, rows, batch_size)) * epochs


def stacked_steps(
    jobs: list[Job], replica: Replica, dropouts: list[Call], scale: Array
) -> Iterator[Step]:
    """Yield the steps of jobs that are sorted by their number of steps, the most first.

    The weights of a batch's rows add up to its job's `scale`.
    """
    if not batch_sizes(jobs[0], replica.training):
        return
    augment = replica.training.augment
    index, is_real = _index(jobs, replica.training)
    sizes = is_real.sum(axis=2)
    all_weights = is_real * (scale / np.maximum(sizes, 1)).astype(np.float32)[..., None]
    all_y = replica.upload_labels(np.concatenate([job.shard.y for job in jobs])[index])
    all_x = torch.from_numpy(np.concatenate([job.shard.x for job in jobs])).to(replica.device)
    if not augment:
        all_x = replica.inputs(all_x).contiguous()

    shapes = zip((sizes > 0).sum(axis=1).tolist(), sizes.max(axis=1).tolist(), strict=True)
    columns = replica.upload(index), all_y[..., None], replica.upload(all_weights[..., None])
    for number, ((busy, rows), own, y, weights) in enumerate(zip(shapes, *columns, strict=True)):
        if (busy, rows) != own.shape:
            own, y, weights = (tensor[:busy, :rows] for tensor in (own, y, weights))
        x, masks = all_x.index_select(0, own.reshape(-1)), list[Tensor]()
        if augment or dropouts:
            moves, masks = _draws(jobs, number, sizes[number, :busy].tolist(), replica, dropouts)
            x = replica.inputs(x, moves).contiguous() if augment else x
        yield Step(x.view(busy, rows, *x.shape[1:]), y, weights, masks)


def _index(jobs: list[Job], training: Training) -> tuple[Array, Array]:
    """Return each batch's rows among all the jobs' shards, and which of those are real.

    Both are [steps, jobs, rows]. A short batch is filled up with its own shard's first row, so
    that no job meets another's.
    """
    sizes = np.array(list(zip_longest(*(batch_sizes(job, training) for job in jobs), fillvalue=0)))
    is_real = np.arange(sizes.max()) < sizes[..., None]
    orders: list[Array] = []
    for job in jobs:
        orders.extend(job.orders(training.epochs) if job.steps is None else job.steps)
    positions = np.zeros(is_real.shape, int)
    positions.swapaxes(0, 1)[is_real.swapaxes(0, 1)] = np.concatenate(orders)
    firsts = np.cumsum([0, *(len(job.shard.y) for job in jobs[:-1])])
    return positions + firsts[:, None], is_real


def _draws(
    jobs: list[Job], number: int, sizes: list[int], replica: Replica, dropouts: list[Call]
) -> tuple[Tensor, list[Tensor]]:
    """Return a step's crops, [jobs * rows, 3], and masks: each job's from its own seed."""
    shape = len(sizes), max(sizes)
    moves = np.zeros((*shape, 3), np.int64)
    masks = [call.result.new_zeros(shape + call.result.shape[1:]) for call in dropouts]
    for at, size in enumerate(sizes):
        seed, rng = step_draws(jobs[at], number)
        if replica.training.augment:
            moves[at, :size] = draw_moves(rng, size)
        generator_of(replica.device).manual_seed(seed)
        for mask, call in zip(masks, dropouts, strict=True):
            mask[at, :size] = call.mask(size)
    return replica.upload(moves.reshape(-1, 3)), masks
