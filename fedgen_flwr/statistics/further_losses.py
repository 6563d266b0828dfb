"""The losses that a learner scores beside the risk."""

from clients.learners.base import NORMALISED_MARGIN
from clients.protocol.arrays import Arrays
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic


class FurtherLosses(Statistic):
    """The mean of each further loss, such as the hinge loss or the cross-entropy."""

    reveals = Reveals.LOSSES
    title = "sums of other losses, such as the cross-entropy"
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        names = (name for name in rows.losses if name not in ("risk", NORMALISED_MARGIN))
        return {name: rows.weighted_sum(rows.losses[name]) for name in names}

    def result(self, means: Arrays, units: float) -> Figures:
        return {name: float(mean) for name, mean in means.items()}
