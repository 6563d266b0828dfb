"""The Brier score."""

import numpy as np

from clients.protocol.standard_errors import error_of_a_mean
from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.log_loss import log_probabilities


class Brier(Metric):
    """The mean squared error of the positive class's probability; of more classes, of them all."""

    limits = (0, 2)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        errors = np.exp(log_probabilities(outputs))
        errors[np.arange(len(labels)), labels] -= 1
        scores = (errors**2).sum(axis=1) / (2 if outputs.shape[1] == 2 else 1)
        return {"scores": scores.sum(), "squares": scores @ scores}

    def figure(self, sums: Arrays) -> float:
        return float(sums["scores"])

    def standard_error(self, sums: Arrays, units: float) -> float:
        mean = self.figure(sums)
        return error_of_a_mean(float(sums["squares"]) - mean**2, units, surprise=1.0)
