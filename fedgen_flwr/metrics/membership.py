"""The loss test of Yeom et al., "Privacy Risk in Machine Learning" (CSF 2018)."""

import numpy as np
from scipy import special

from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.auc import area_under_curve, bins_of

_BINS, _SMALLEST, _LARGEST = 8192, 1e-9, 1e15


class Membership(Metric):
    """The chance that a training row has a lower loss than a held-out one; a tie is half.

    It is one simple test, so the model gives away at least so much. The bins are fixed, each
    about 1% wider than the last.
    """

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if labels.dtype.kind == "f":
            fit = -np.abs(outputs[:, 0] - labels)
        else:  # the true class's log odds, which tell losses apart that round to zero
            is_true = labels[:, None] == np.arange(outputs.shape[1])
            fit = outputs[is_true] - special.logsumexp(np.where(is_true, -np.inf, outputs), axis=1)
        bins = bins_of(np.nan_to_num(fit), _BINS, _SMALLEST, np.arcsinh(_LARGEST / _SMALLEST))
        return {"counts": np.bincount(bins, minlength=_BINS)}

    def figure(self, sums: Arrays) -> float:
        """One set of rows alone has no figure."""
        return np.nan

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        return sums["counts"]

    def contrast(self, trained: Arrays, held_out: Arrays) -> float:
        return area_under_curve(held_out["counts"], trained["counts"])
