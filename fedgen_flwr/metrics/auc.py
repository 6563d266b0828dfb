"""The area under the ROC curve, from histograms of the scores."""

import numpy as np

from fedgen_flwr import Array, Arrays, InputError, Metric

_BINS = 4096
_SMALLEST, _LARGEST = 1e-6, 1e4

_RANGE = np.arcsinh(_LARGEST / _SMALLEST)
LOWER_EDGES = _SMALLEST * np.sinh((2 * np.arange(_BINS) / _BINS - 1) * _RANGE)
"""The score at which each bin begins."""


class AUC(Metric):
    """The chance that a row of the positive class scores above one of the other; a tie is half.

    Clients cannot agree on bins from each other's scores, so the bins are fixed. They widen with
    the score, each by about 1%, and so suit scores of any scale.
    """

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError(
                "A ranking of the rows needs two classes. Leave the metric out, or set classes."
            )
        scores = np.nan_to_num(outputs[:, 1] - outputs[:, 0])
        place = np.arcsinh(scores / _SMALLEST) / _RANGE
        bins = ((place + 1) * _BINS / 2).clip(0, _BINS - 1).astype(int)
        return {"counts": np.bincount(labels * _BINS + bins, minlength=2 * _BINS).reshape(2, -1)}

    def figure(self, sums: Arrays) -> float:
        negatives, positives = sums["counts"]
        pairs = negatives.sum() * positives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan

    def curve(self, sums: Arrays) -> Array | None:
        """The ROC curve, at fixed rates of false positives."""
        grid, from_top = np.linspace(0, 1, 41), sums["counts"][:, ::-1].cumsum(axis=1)
        if not from_top[:, -1].all():
            return None
        false, true = np.pad(from_top / from_top[:, -1:], ((0, 0), (1, 0)))
        return np.array([grid, np.interp(grid, false, true), np.ones(len(grid))])
