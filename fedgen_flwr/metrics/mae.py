"""The mean absolute error of a regression."""

import numpy as np

from fedgen_flwr import Array, Arrays, InputError, Metric


class MAE(Metric):
    """The mean of |prediction - label|."""

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if labels.dtype.kind != "f":
            raise InputError(
                "metrics='mae' is for a regression. Leave it out, or set model=linear."
            )
        return {"error": np.abs(outputs[:, 0] - labels).sum()}

    def figure(self, sums: Arrays) -> float:
        return float(sums["error"])
