"""The error rate in which every class counts the same."""

import numpy as np

from fedgen_flwr import Array, Arrays, InputError, Metric


class BalancedError(Metric):
    """The mean, over the classes that occur, of the share of a class's rows that are missed."""

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if (classes := outputs.shape[1]) < 2:
            raise InputError("A regression has no classes to measure. Use metrics=rmse,mae,r2.")
        true_score = outputs[np.arange(len(labels)), labels]
        wrong = (outputs >= true_score[:, None]).sum(axis=1) > 1  # a tie is an error
        return {
            "rows": np.bincount(labels, minlength=classes),
            "wrong": np.bincount(labels, wrong, classes),
        }

    def figure(self, sums: Arrays) -> float:
        occur = sums["rows"] > 0
        return float((sums["wrong"][occur] / sums["rows"][occur]).mean())
