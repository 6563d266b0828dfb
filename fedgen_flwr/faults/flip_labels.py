"""Poisoned labels, as in Yin et al., "Byzantine-Robust Distributed Learning" (ICML 2018)."""

from fedgen_flwr import Fault, Job, Shard


class FlipLabels(Fault):
    """Of C classes, a faulty client trains on C - 1 - y. Numbers are mirrored at their mean."""

    def prepare(self, job: Job) -> None:
        classes, y = job.task.classes, job.shard.y
        job.shard = Shard(job.shard.x, classes - 1 - y if classes else 2 * y.mean() - y)
