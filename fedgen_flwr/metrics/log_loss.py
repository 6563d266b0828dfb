"""The cross-entropy."""

import numpy as np
from scipy import special

from clients.protocol.standard_errors import error_of_a_mean
from fedgen_flwr import Array, Arrays, InputError, Metric


def log_probabilities(outputs: Array) -> Array:
    """Turn log odds [rows, classes] into the logarithms of probabilities."""
    if outputs.shape[1] < 2:
        raise InputError("A regression gives no probabilities. Use metrics=rmse,mae,r2.")
    return special.log_softmax(outputs.astype(np.float64), axis=1)


class LogLoss(Metric):
    """The mean of -ln(the probability given to the true class)."""

    limits = (0, np.inf)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        losses = -log_probabilities(outputs)[np.arange(len(labels)), labels]
        return {"loss": losses.sum(), "squares": losses @ losses}

    def figure(self, sums: Arrays) -> float:
        return float(sums["loss"])

    def standard_error(self, sums: Arrays, units: float) -> float:
        mean = self.figure(sums)
        return error_of_a_mean(float(sums["squares"]) - mean**2, units, surprise=4.0)
