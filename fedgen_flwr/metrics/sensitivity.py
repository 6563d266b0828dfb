"""The share of the positive rows that are found."""

import numpy as np

from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr import Array, Arrays, InputError, Metric
from fedgen_flwr.metrics.balanced_error import BalancedError


class Sensitivity(Metric):
    """The share of the positive class's rows that the model gets right."""

    limits = (0, 1)
    label = 1

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError(
                "Sensitivity and specificity need two classes. Leave them out, or set classes."
            )
        return BalancedError().sums(outputs, labels)

    def figure(self, sums: Arrays) -> float:
        rows = sums["rows"][self.label]
        return float(1 - sums["wrong"][self.label] / rows) if rows else np.nan

    def standard_error(self, sums: Arrays, units: float) -> float:
        own = float(units * sums["rows"][self.label])
        return error_of_a_share(self.figure(sums), own) if own else np.nan
