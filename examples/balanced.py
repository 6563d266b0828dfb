"""The balanced error, which a model cannot lower by ignoring a rare class.

In this folder: fedgen run metrics=balanced:BalancedError R=1,10 trials=20
"""

import numpy as np

from fedgen_flwr import Array, Arrays, Metric


class BalancedError(Metric):
    """The mean, over the classes that occur, of each class's error rate."""

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        classes, wrong = outputs.shape[1], outputs.argmax(axis=1) != labels
        return {
            "rows": np.bincount(labels, minlength=classes),
            "errors": np.bincount(labels, wrong, minlength=classes),
        }

    def figure(self, sums: Arrays) -> float:
        occurs = sums["rows"] > 0
        return float(np.mean(sums["errors"][occurs] / sums["rows"][occurs]))
