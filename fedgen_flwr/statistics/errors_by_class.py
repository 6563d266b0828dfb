"""The gap to a test split whose mix of classes is not that of the training rows."""

import math

import numpy as np

from clients.protocol.arrays import Arrays
from clients.protocol.run import RowSet, Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals


class ErrorsByClass(Statistic):
    """The gaps to a test split, with each of its classes weighted as in the training rows.

    Otherwise another mix of classes would pass for overfitting. A class that the test split lacks
    is in neither side of the gap.
    """

    reveals = Reveals.HITS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        classes = len(rows.schema.classes)
        return {
            "rows": np.bincount(rows.labels, rows.row_weights, classes),
            "errors": np.bincount(rows.labels, rows.row_weights * rows.risk, classes),
        }

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        trained, tested = totals[RowSet.TRAINED].sums, totals[RowSet.HELD_OUT].sums
        both = (trained["rows"] > 0) & (tested["rows"] > 0)
        if not both.any():
            return {"generalization_error": math.nan}
        before, after = (own["errors"][both] / own["rows"][both] for own in (trained, tested))
        gap = float(np.average(after - before, weights=trained["rows"][both]))
        risk = figures["empirical_risk"] + gap
        return {
            "reweighted_risk": risk,
            "generalization_error": gap,
            "margin_generalization_error": risk - figures.get("empirical_margin_loss", math.nan),
        }
