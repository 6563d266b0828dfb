"""The Brier score."""

import numpy as np

from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.log_loss import log_probabilities


class Brier(Metric):
    """The mean squared error of the positive class's probability; of more classes, of them all."""

    limits = (0, 2)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        errors = np.exp(log_probabilities(outputs))
        errors[np.arange(len(labels)), labels] -= 1
        return {"squares": (errors**2).sum() / (2 if outputs.shape[1] == 2 else 1)}

    def figure(self, sums: Arrays) -> float:
        return float(sums["squares"])
