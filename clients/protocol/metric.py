"""A figure that is made from sums, so that no row has to leave a client."""

import math
from abc import ABC, abstractmethod

from clients.protocol.arrays import Array, Arrays
from clients.protocol.plugins import overrides


class Metric(ABC):
    """A measure beside the risk. Its columns are named after its class, in lower case.

    Attributes:
        needs_probabilities: If so, it is measured only for models whose outputs are log odds.
        limits: The lowest and the highest value that it can have. Intervals stay within them.
    """

    needs_probabilities: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)

    @abstractmethod
    def sums(self, outputs: Array, labels: Array) -> Arrays:
        """Client: return sums over its rows, for `outputs` [rows, outputs] and `labels` [rows].

        The outputs are a score for each class, or one number. Labels are class numbers or values.
        """

    @abstractmethod
    def figure(self, sums: Arrays) -> float:
        """Server: return the figure. Each row counts with its weight in the risk, 1 in all."""

    def standard_error(self, sums: Arrays, units: float) -> float:
        """Server: return the figure's standard error, for rows that are worth so many units.

        Without one, the figure's interval comes from the trials alone.
        """
        return math.nan

    def unbiased(self, sums: Arrays, units: float) -> float:
        """Return the figure, less what chance adds on so few units. Not a public interface."""
        return self.figure(sums)

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        """If all sums are histograms [..., bins], return each bin's rows. Not a public interface.

        FedGen then merges neighbouring bins, so that no score leaves or is stored beside its label.
        """
        return None

    def curve(self, sums: Arrays) -> Array | None:
        """Return [3, points] for the report to draw: x, y and a weight. Not a public interface."""
        return None

    def contrast(self, trained: Arrays, held_out: Arrays) -> float:
        """Return a figure that compares the two sets' sums. Not a public interface."""
        return math.nan


def reads_scores(metric: Metric) -> bool:
    """Whether a metric's sums are of scores, and not only of right and wrong predictions."""
    return metric.needs_probabilities or overrides(metric, Metric, "rows_in_bins")
