"""Sensitivity and specificity for two classes, from the errors alone."""

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.run import RowSet, Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals


class DetectionRates(Statistic):
    """Each client's own rates, and those of all clients' held-out rows pooled."""

    reveals = Reveals.HITS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        pooled, marked = rows.pooled(), marks(rows.labels, rows.risk)
        return {name: pooled.weighted_sum(own) for name, own in marked.items()}

    def by_client(self, rows: Sample) -> Arrays:
        marked = marks(rows.labels, rows.risk)
        return rates({name: rows.client_means(own) for name, own in marked.items()})

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        if RowSet.HELD_OUT not in totals:  # a site has withheld its counts
            return {} if run.is_masked else dict.fromkeys(("sensitivity", "specificity"), np.nan)
        return {name: float(rate) for name, rate in rates(totals[RowSet.HELD_OUT].sums).items()}


def marks(labels: Array, errors: Array) -> Arrays:
    """Mark each class's rows, and those of them that the model gets wrong."""
    missed = labels * errors
    return {
        "positives": labels,
        "missed": missed,
        "negatives": 1 - labels,
        "alarms": errors - missed,
    }


def rates(sums: Arrays) -> Arrays:
    """Return both rates from the sums or the means of `marks`; NaN for a class without rows."""
    with np.errstate(invalid="ignore"):
        return {
            "sensitivity": 1 - sums["missed"] / sums["positives"],
            "specificity": 1 - sums["alarms"] / sums["negatives"],
        }
