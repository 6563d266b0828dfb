"""FedAvg, after which each client fine-tunes the model on its own rows before it is scored.

In this folder: fedgen run strategy=finetune:FineTune partition=dirichlet classes=all unseen=3
"""

from collections.abc import Callable
from dataclasses import dataclass

from fedgen_flwr import Algorithm, Array, Job


@dataclass
class FineTune(Algorithm):
    """One more local training, with the step size multiplied by the key `tuning-rate`."""

    tuning_rate: float = 1.0
    memoryless = True  # the global model is still the plain mean

    def personalise(self, job: Job, train: Callable[[Job], Array]) -> Array:
        job.lr *= self.tuning_rate
        return train(job)
