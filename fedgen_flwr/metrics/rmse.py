"""The root mean squared error of a regression."""

import numpy as np

from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.mae import errors


class RMSE(Metric):
    """The square root of the risk, in the label's own unit."""

    limits = (0, np.inf)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        return {"squares": (errors(outputs, labels) ** 2).sum()}

    def figure(self, sums: Arrays) -> float:
        return float(np.sqrt(sums["squares"]))
