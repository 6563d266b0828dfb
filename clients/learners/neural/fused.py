"""The trainer `fused`, which can average small clients' models without ever forming one.

Under plain SGD a step adds slopeᵀ inputs to a layer's weight. For a client with few rows, those
factors are smaller than the weight. All clients then multiply by the one global weight, and the
round's mean is one product of all their factors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from clients.learners.neural.dense import DenseNetwork, FactoredWeight
from clients.learners.neural.stacked import StackTrainer
from clients.learners.neural.stacked_rows import batch_sizes, stacked_steps
from clients.protocol.arrays import Array
from clients.protocol.job import Job


@dataclass
class FusedTrainer(StackTrainer):
    """Trains a plain stack of linear layers."""

    network: DenseNetwork

    def sum_trained(self, jobs: list[Job], runs: Array, weights: Array) -> Array:
        training, layout = self.replica.training, self.replica.layout
        is_plain = training.optimizer == "sgd" and not (training.momentum or training.weight_decay)
        widths = sum(sum(tensor.shape) for tensor in layout.tensors if len(tensor.shape) == 2)
        are_small = np.array(
            [
                is_plain and not job.proximal and self._rows(job) * widths <= layout.size
                for job in jobs
            ]
        )
        sums = np.zeros((runs.max() + 1, layout.size))
        if len(others := np.flatnonzero(~are_small)):
            found = super().sum_trained([jobs[at] for at in others], runs[others], weights[others])
            sums[: len(found)] = found
        for run in set(runs[are_small].tolist()):
            own = np.flatnonzero(are_small & (runs == run)).tolist()
            own.sort(key=lambda at: -len(batch_sizes(jobs[at], training)))
            total = weights[own].sum()
            mean = self._mean([jobs[at] for at in own], weights[own] / total)
            torch.from_numpy(sums[run]).add_(mean.cpu(), alpha=total)
        return sums

    def _rows(self, job: Job) -> int:
        """Count the rows of all of a job's steps."""
        return sum(batch_sizes(job, self.replica.training))

    @torch.no_grad()
    def _mean(self, jobs: list[Job], shares: Array) -> torch.Tensor:
        """Return the mean model of one run's jobs, of which those with most steps come first."""
        replica = self.replica
        scale = np.array([-job.lr for job in jobs])
        steps = list(stacked_steps(jobs, replica, self.trace.dropouts, scale))
        rows, mean = sum(step.x.shape[1] for step in steps), replica.upload(jobs[0].model)
        pieces = mean.split([tensor.numel() for tensor in replica.tensors])
        firsts = [
            piece.view(like.shape) for piece, like in zip(pieces, replica.tensors, strict=True)
        ]
        tensors: list[Any] = [
            FactoredWeight(first, len(jobs), rows)
            if first.ndim == 2
            else first.repeat(len(jobs), 1)
            for first in firsts
        ]
        for step in steps:
            busy = [t if isinstance(t, FactoredWeight) else t[: len(step.x)] for t in tensors]
            factors = self.network.factors(busy, step.x, step.masks, step.slope_at)
            for tensor, (slope, inputs) in zip(busy, factors, strict=True):
                if isinstance(tensor, FactoredWeight):
                    assert inputs is not None
                    tensor.add(slope, inputs)
                else:
                    tensor.add_(slope.sum(1))
        on_device = replica.upload(shares.astype(np.float32))
        for first, tensor in zip(firsts, tensors, strict=True):
            if isinstance(tensor, FactoredWeight):
                tensor.average(on_device)
            else:
                first.add_(on_device @ (tensor - first))
        return mean
