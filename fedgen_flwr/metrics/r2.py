"""The coefficient of determination."""

import numpy as np

from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.mae import errors


class R2(Metric):
    """One less the squared error's share of the labels' variance, on the same rows."""

    limits = (-np.inf, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        squares = (errors(outputs, labels) ** 2).sum()
        return {"squares": squares, "moments": np.array([labels.sum(), labels @ labels])}

    def figure(self, sums: Arrays) -> float:
        mean, square = sums["moments"]
        variance = square - mean**2
        return float(1 - sums["squares"] / variance) if variance > 1e-12 * square else np.nan
