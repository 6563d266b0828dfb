"""The area under the curve of precision and recall."""

import numpy as np

from fedgen_flwr import Arrays
from fedgen_flwr.metrics.auc import OfTwoHistograms


class AveragePrecision(OfTwoHistograms):
    """The mean, over the positive class's rows, of the precision at each one's score."""

    title = "Average precision"
    limits = (0, 1)

    def figure(self, sums: Arrays) -> float:
        negatives, positives = sums["counts"][:, ::-1]
        if not (found := positives > 0).any():
            return np.nan
        precision = positives.cumsum()[found] / (positives + negatives).cumsum()[found]
        return float(np.average(precision, weights=positives[found]))
