"""The area under the ROC curve, from histograms of the scores."""

import numpy as np
from scipy import special

from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr import Array, Arrays, InputError, Metric

_BINS = 4096
_BINS_BY_CLASS, _RANGE_BY_CLASS = 1024, 4.5
_SMALLEST, _LARGEST = 1e-6, 1e4

_RANGE = np.arcsinh(_LARGEST / _SMALLEST)
LOWER_EDGES = _SMALLEST * np.sinh((2 * np.arange(_BINS) / _BINS - 1) * _RANGE)
"""The score at which each bin begins."""


class AUC(Metric):
    """The chance that a row of the positive class scores above one of the other; a tie is half.

    Clients cannot agree on bins from each other's scores, so the bins are fixed. They widen with
    the score, each by about 1%, and so suit scores of any scale.

    Of more classes, it is the mean of each one's AUC against the rest, by its probability.
    """

    limits = (0, 1)

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if (classes := outputs.shape[1]) < 2:
            raise InputError("A ranking of the rows needs classes. Leave the metric out.")
        if classes == 2:
            scores = np.nan_to_num(outputs[:, 1] - outputs[:, 0]).clip(-_LARGEST, _LARGEST)
            bins = labels * _BINS + bins_of(scores, _BINS, _SMALLEST, _RANGE)
            return {"counts": np.bincount(bins, minlength=2 * _BINS).reshape(2, -1)}
        chances = special.softmax(np.nan_to_num(outputs).astype(float), axis=1)
        each, width = np.arange(classes), _BINS_BY_CLASS
        bins = bins_of(special.logit(chances), width, 1, _RANGE_BY_CLASS)
        bins += (2 * each + (labels[:, None] == each)) * width
        counts = np.bincount(bins.ravel(), minlength=2 * classes * width)
        return {"by_class": counts.reshape(classes, 2, width)}

    def figure(self, sums: Arrays) -> float:
        if "counts" in sums:
            return area_under_curve(*sums["counts"])
        areas = [area for own in sums["by_class"] if not np.isnan(area := area_under_curve(*own))]
        return float(np.mean(areas)) if areas else np.nan

    def standard_error(self, sums: Arrays, units: float) -> float:
        if "counts" in sums:
            return _standard_error(sums["counts"], units)
        errors = np.array([_standard_error(own, units) for own in sums["by_class"]])
        errors = errors[~np.isnan(errors)]
        # A row is in each class's AUC, which at most doubles the variance of independent ones.
        return float(np.sqrt(2 * errors @ errors) / len(errors)) if len(errors) else np.nan

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        if "counts" in sums:
            return sums["counts"].sum(axis=0)
        return sums["by_class"].sum(axis=1, keepdims=True)

    def curve(self, sums: Arrays) -> Array | None:
        """The ROC curve, at fixed rates of false positives; of more classes, each one's AUC."""
        if "by_class" in sums:
            return np.array(
                [(at, area_under_curve(*own), 1) for at, own in enumerate(sums["by_class"])]
            ).T
        grid, from_top = np.linspace(0, 1, 41), sums["counts"][:, ::-1].cumsum(axis=1)
        if not from_top[:, -1].all():
            return None
        false, true = np.pad(from_top / from_top[:, -1:], ((0, 0), (1, 0)))
        return np.array([grid, np.interp(grid, false, true), np.ones(len(grid))])


def bins_of(scores: Array, bins: int, smallest: float, reach: float) -> Array:
    """Return each score's bin. The bins are equal steps of arcsinh(score / smallest), to ±reach."""
    place = np.arcsinh(scores / smallest) / reach
    return ((place + 1) * bins / 2).clip(0, bins - 1).astype(int)


def _standard_error(counts: Array, units: float) -> float:
    """Return Hanley and McNeil's, in Newcombe's form."""
    if np.isnan(area := area_under_curve(*counts)):
        return np.nan
    pairs = counts.sum(axis=1).prod() * units**2
    overlap = (1 - area) / (2 - area) + area / (1 + area)
    return error_of_a_share(area, float(pairs / (1 + max(units / 2 - 1, 0) * overlap)))


def area_under_curve(negatives: Array, positives: Array) -> float:
    """Return the AUC of two histograms of scores."""
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan


class OfTwoHistograms(Metric):
    """A figure that is made from the AUC's histograms, of two classes' scores."""

    title: str

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        if outputs.shape[1] != 2:
            raise InputError(f"{self.title} needs two classes. Leave it out, or set classes.")
        return AUC().sums(outputs, labels)

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        return AUC().rows_in_bins(sums)
