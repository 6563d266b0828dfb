"""Whether a model's probabilities can be taken at their word."""

import numpy as np
from scipy import special

from fedgen_flwr import Array, Arrays, Metric
from fedgen_flwr.metrics.log_loss import log_probabilities

_BINS = 10
_CANDIDATES = 200


def by_chance(chances: Array, rows: Array, events: Array) -> Arrays:
    """Add up the rows and the events that have each of these chances, in ten equal bins."""
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], chances)
    values = {"rows": rows, "expected": rows * chances, "observed": events}
    return {name: np.bincount(bins, weights, _BINS) for name, weights in values.items()}


class Calibration(Metric):
    """The mean gap between a probability and how often it comes true, in ten equal bins.

    That is the positive class's probability; of more classes, the likeliest one's. What chance
    adds to the gaps is taken out, so the figure is below the usual expected calibration error.
    """

    limits = (0, 1)
    needs_probabilities = True

    def sums(self, outputs: Array, labels: Array) -> Arrays:
        p = np.exp(log_probabilities(outputs))
        said = np.ones(len(p), int) if p.shape[1] == 2 else p.argmax(axis=1)
        chance = p[np.arange(len(p)), said]
        return by_chance(chance, np.ones(len(p)), labels == said)

    def figure(self, sums: Arrays) -> float:
        return float(np.abs(sums["expected"] - sums["observed"]).sum())

    def unbiased(self, sums: Arrays, units: float) -> float:
        """Return the gap which, in every bin and with chance added, would give the gaps seen."""
        is_used = sums["rows"] > 0
        rows, chances = sums["rows"][is_used], sums["expected"][is_used] / sums["rows"][is_used]
        noise = np.sqrt(np.abs(rows * chances * (1 - chances)) / units) + 1e-12
        seen = self.figure(sums)
        gaps = np.linspace(0, seen, _CANDIDATES)
        z = np.outer(gaps, rows / noise)
        folded = z * special.erf(z / np.sqrt(2)) + np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2)
        return float(np.interp(seen, folded @ noise, gaps))

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        return sums["rows"]

    def curve(self, sums: Arrays) -> Array | None:
        rows = np.maximum(sums["rows"], 1e-300)
        return np.array([sums["expected"] / rows, sums["observed"] / rows, sums["rows"]])
