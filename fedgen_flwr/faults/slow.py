"""Stragglers that send partial work, as in Li et al. (MLSys 2020)."""

from dataclasses import dataclass, field

import numpy as np

from clients.protocol.ranges import Inside
from fedgen_flwr import Fault, Job


@dataclass(frozen=True)
class Slow(Fault):
    """A faulty client takes only a share of its local steps, and at least one.

    Where those would not reach all rows of its shard, its batches grow. Otherwise the empirical
    risk would count rows that never trained.
    """

    pace: Inside = field(default=0.25, metadata={"help": "the share of its steps that is taken"})

    def prepare(self, job: Job) -> None:
        count = max(1, round(self.pace * job.step_count))
        batches = job.batches(1, job.batch_size)  # one epoch, or all steps if they are set
        order = np.concatenate(batches)
        needed = np.unique(order, return_index=True)[1].max() + 1
        if sum(map(len, batches[:count])) >= needed:
            job.step_count = count
        else:
            job.steps = np.array_split(order[:needed], count)
