"""The area under the curve of precision and recall."""

import numpy as np

from fedgen_flwr import Array, Arrays, InputError, Metric
from fedgen_flwr.metrics.auc import AUC


class AveragePrecision(Metric):
    """The mean, over the positive class's rows, of the precision at each one's score."""

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError("Average precision needs two classes. Leave it out, or set classes.")
        return AUC().sums(outputs, labels)

    def figure(self, sums: Arrays) -> float:
        negatives, positives = sums["counts"][:, ::-1]
        if not (found := positives > 0).any():
            return np.nan
        precision = positives.cumsum()[found] / (positives + negatives).cumsum()[found]
        return float(np.average(precision, weights=positives[found]))

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        return AUC().rows_in_bins(sums)
