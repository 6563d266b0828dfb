"""Poisoned labels, as in Yin et al., "Byzantine-Robust Distributed Learning" (ICML 2018)."""

from fedgen_flwr import Fault, Job, Shard


class FlipLabels(Fault):
    """Of C classes, a faulty client trains on C - 1 - y. A number is mirrored at its mean."""

    def prepare(self, job: Job) -> None:
        task = job.task
        total = task.classes - 1 if task.classes else 2 * task.label_scaling.mean[0]
        job.shard = Shard(job.shard.x, total - job.shard.y)
