"""Private SGD (Abadi et al., CCS 2016): the one place where a private run reads training rows.

Every model takes these steps, and gives them only each row's gradient. A unit is what ε is about:
a row, or a group's rows together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from clients.learners.base import Learner, descend
from clients.learners.clipping import by_group, clipped_sum
from clients.protection.masks import keystream
from clients.protocol.arrays import Array
from clients.protocol.job import Job, Shard
from clients.protocol.model import Training
from clients.protocol.run import Noise

_MOST_VALUES = 1 << 23
"""How many numbers the gradients of the groups in one call may have."""


@dataclass(frozen=True)
class PrivateShard:
    """A job's rows, its noise and the secret `key` of that. `sizes` has each unit's rows."""

    rows: Shard
    sizes: Array
    noise: Noise
    key: bytes

    def step_count(self, training: Training) -> int:
        """Return how many steps the job takes. Each unit is in one step of each epoch."""
        return training.epochs * math.ceil(len(self.sizes) / training.batch_size)


def train(learner: Learner, job: Job, shard: PrivateShard, training: Training) -> Array:
    """Return the whole flat model. Only `_noisy_mean` sees a row, and no buffer changes."""
    batches = list(_batches(len(shard.sizes), training, job.seed))

    def gradient_at(model: Array, step: int) -> Array:
        return _noisy_mean(learner, model, shard, batches[step], step)

    return descend(job, training, learner.layout, len(batches), gradient_at)


def _batches(units: int, training: Training, seed: int) -> Iterator[Array]:
    """Yield batches of nearly one size, since the noise would swamp a short last one."""
    rng = np.random.default_rng(seed)
    for _ in range(training.epochs):
        yield from np.array_split(rng.permutation(units), math.ceil(units / training.batch_size))


def _noisy_mean(
    learner: Learner, model: Array, shard: PrivateShard, units: Array, step: int
) -> Array:
    """Return the mean of these units' clipped gradients, with the step's noise."""
    size, clip = learner.layout.trained.stop, shard.noise.clip
    total = shard.noise.multiplier * secret_normals(shard.key, step, size)
    has_groups, ends = len(shard.sizes) < len(shard.rows.y), np.cumsum(shard.sizes)
    most = learner.gradient_rows
    if has_groups:
        most = max(1, min(most * len(ends) // ends[-1], _MOST_VALUES // size))
    for number, some in enumerate(np.split(units, range(most, len(units), most))):
        sizes = shard.sizes[some]
        rows = np.repeat(ends[some] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        seed = hash((step, number, int(some[0]))) % (1 << 62)  # for dropout and crops
        with np.errstate(all="ignore"):
            gradients = learner.row_gradients(model, shard.rows.x[rows], shard.rows.y[rows], seed)
            total += clipped_sum(by_group(gradients, sizes) if has_groups else gradients, clip)
    return total * (clip / len(units))


def secret_normals(key: bytes, step: int, size: int) -> Array:
    """Return standard normal numbers that nobody can foresee without the key."""
    return special.ndtri(((keystream(key, size, step) >> 12) + 0.5) / 2**52)
