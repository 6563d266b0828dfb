"""The mean absolute error of a regression."""

import numpy as np

from clients.protocol.standard_errors import error_of_a_mean
from fedgen_flwr import Array, Arrays, InputError, Metric


def errors(outputs: Array, labels: Array) -> Array:
    """Return each prediction less its label."""
    if labels.dtype.kind != "f":
        raise InputError("That metric is for a regression. Leave it out, or set model=linear.")
    return outputs[:, 0].astype(np.float64) - labels


class MAE(Metric):
    """The mean of |prediction - label|."""

    limits = (0, np.inf)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        sizes = np.abs(errors(outputs, labels))
        return {"error": sizes.sum(), "squares": sizes @ sizes}

    def figure(self, sums: Arrays) -> float:
        return float(sums["error"])

    def standard_error(self, sums: Arrays, units: float) -> float:
        mean = self.figure(sums)
        return error_of_a_mean(float(sums["squares"]) - mean**2, units, surprise=3 * mean)
