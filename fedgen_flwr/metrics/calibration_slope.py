"""Whether a model's probabilities are too extreme, or too timid."""

import numpy as np
from scipy import special

from fedgen_flwr import Array, Arrays
from fedgen_flwr.metrics.auc import LOWER_EDGES, OfTwoHistograms
from fedgen_flwr.metrics.calibration import Calibration, by_chance

_CENTRES = np.append((LOWER_EDGES[:-1] + LOWER_EDGES[1:]) / 2, LOWER_EDGES[-1])
_MOST_STEPS = 50


class CalibrationSlope(OfTwoHistograms):
    """The slope of a logistic regression of the outcome on the model's log odds; ideally 1.

    Below 1, the probabilities are too extreme. It is fitted to the AUC's histograms, and there is
    none where the scores separate the classes.
    """

    title = "The calibration slope"
    needs_probabilities = True

    def figure(self, sums: Arrays) -> float:
        return _fit(sums["counts"])[0]

    def standard_error(self, sums: Arrays, units: float) -> float:
        return float(np.sqrt(_fit(sums["counts"])[1] / units))

    def curve(self, sums: Arrays) -> Array | None:
        counts = sums["counts"]
        return Calibration().curve(by_chance(special.expit(_CENTRES), counts.sum(0), counts[1]))


def _fit(counts: Array) -> tuple[float, float]:
    """Return the slope, and its variance on one row: the larger of the model's and the sandwich."""
    labels, bins = np.nonzero(counts > 0)
    negatives, positives = bins[labels == 0], bins[labels == 1]
    if not (len(negatives) and len(positives)):
        return np.nan, np.nan
    if negatives[-1] <= positives[0] or positives[-1] <= negatives[0]:
        return np.nan, np.nan
    shares, scores = counts[labels, bins], _CENTRES[bins]
    x, line = np.column_stack([np.ones(len(bins)), scores - shares @ scores]), np.zeros(2)
    for _ in range(_MOST_STEPS):
        chances = special.expit(x @ line)
        hessian = x.T * (shares * chances * (1 - chances)) @ x
        if not np.linalg.det(hessian) > 0:
            break
        inverse = np.linalg.inv(hessian)
        step = inverse @ (shares * (labels - chances) @ x)
        line += step
        if np.abs(x @ step).max() < 1e-6:
            sandwich = shares @ ((labels - chances) * (x @ inverse[1])) ** 2
            return float(line[1]), float(max(inverse[1, 1], sandwich))
    return np.nan, np.nan
