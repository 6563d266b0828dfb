"""The area under the ROC curve, from histograms of the scores."""

import numpy as np

from fedgen_flwr import Array, Arrays, InputError, Metric

_BINS = 4096
_SMALLEST, _LARGEST = 1e-6, 1e4


class AUC(Metric):
    """The chance that a row of the second class scores above one of the first; a tie is half.

    Clients cannot agree on bins from each other's scores, so the bins are fixed. They widen with
    the score, each by about 1%, and so suit scores of any scale.
    """

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError("metrics='auc' needs two classes. Leave it out, or set classes.")
        scores = np.nan_to_num(outputs[:, 1] - outputs[:, 0])
        place = np.arcsinh(scores / _SMALLEST) / np.arcsinh(_LARGEST / _SMALLEST)
        bins = ((place + 1) * _BINS / 2).clip(0, _BINS - 1).astype(int)
        return {"counts": np.bincount(labels * _BINS + bins, minlength=2 * _BINS).reshape(2, -1)}

    def figure(self, sums: Arrays) -> float:
        negatives, positives = sums["counts"]
        pairs = negatives.sum() * positives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan
