"""The error rate in which every class counts the same."""

import numpy as np

from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr import Array, Arrays, InputError, Metric

_MOST_CLASSES_IN_A_MATRIX = 30


class BalancedError(Metric):
    """The mean, over the classes that occur, of the share of a class's rows that are missed."""

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if (classes := outputs.shape[1]) < 2:
            raise InputError("A regression has no classes to measure. Use metrics=rmse,mae,r2.")
        said = outputs.argmax(axis=1)
        sums = {
            "rows": np.bincount(labels, minlength=classes),
            "wrong": np.bincount(labels, said != labels, classes),
        }
        if 2 < classes <= _MOST_CLASSES_IN_A_MATRIX:
            sums["confusion"] = np.bincount(labels * classes + said, minlength=classes**2)
        return sums

    def figure(self, sums: Arrays) -> float:
        occur = sums["rows"] > 0
        return float((sums["wrong"][occur] / sums["rows"][occur]).mean())

    def standard_error(self, sums: Arrays, units: float) -> float:
        occur = sums["rows"] > 0
        rows = sums["rows"][occur]
        errors = error_of_a_share(sums["wrong"][occur] / rows, units * rows)
        return float(np.linalg.norm(errors) / len(errors))

    def curve(self, sums: Arrays) -> Array | None:
        """The confusion matrix: each true class, predicted class, and their share of the rows."""
        if "confusion" not in sums:
            return None
        cells = np.divmod(np.arange(len(sums["confusion"])), len(sums["rows"]))
        return np.array([*cells, sums["confusion"]])
