"""The cross-entropy."""

import numpy as np
from scipy import special

from fedgen_flwr import Array, Arrays, InputError, Metric


def log_probabilities(outputs: Array) -> Array:
    """Turn log odds [rows, classes] into the logarithms of probabilities."""
    if outputs.shape[1] < 2:
        raise InputError("A regression gives no probabilities. Use metrics=rmse,mae,r2.")
    logs: Array = special.log_softmax(outputs.astype(np.float64), axis=1)
    return logs


class LogLoss(Metric):
    """The mean of -ln(the probability given to the true class)."""

    limits = (0, np.inf)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        return {"loss": -log_probabilities(outputs)[np.arange(len(labels)), labels].sum()}

    def figure(self, sums: Arrays) -> float:
        return float(sums["loss"])
