"""Whether a model expects as many positive rows as there are."""

import numpy as np

from clients.protocol.standard_errors import error_of_a_mean
from fedgen_flwr import Array, Arrays, InputError, Metric
from fedgen_flwr.metrics.log_loss import log_probabilities


class ObservedOverExpected(Metric):
    """The number of positive rows over the sum of their class's probabilities; ideally 1."""

    limits = (0, np.inf)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError("Observed over expected needs two classes. Leave the metric out.")
        pairs = np.array([labels, np.exp(log_probabilities(outputs)[:, 1])])
        return {"events": pairs.sum(axis=1), "products": pairs @ pairs.T}

    def figure(self, sums: Arrays) -> float:
        observed, expected = sums["events"]
        return float(observed / expected) if expected else np.nan

    def standard_error(self, sums: Arrays, units: float) -> float:
        if np.isnan(ratio := self.figure(sums)):
            return np.nan
        residual = np.array([1, -ratio])
        variance = float(residual @ sums["products"] @ residual)
        return error_of_a_mean(variance, units, surprise=1.0) / float(sums["events"][1])
