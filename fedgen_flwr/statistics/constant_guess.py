"""The risk of the best constant guess, which a useful model must beat."""

from dataclasses import replace

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.run import RowSet, Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals


class ConstantGuess(Statistic):
    """The risk of always guessing the commonest class, or of predicting the labels' mean."""

    reveals = Reveals.LABELS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        task = rows.host.run.task
        if rows.name == RowSet.UNSEEN:  # they count the same in a bound for a new client
            rows = replace(rows, weights=rows.weights > 0)
        if task.classes:
            return {"classes": np.bincount(rows.labels, rows.row_weights, task.classes)}
        centred = rows.labels - task.label_scaling.mean[0]  # or digits would be lost
        return {"powers": rows.row_weights @ np.vander(centred, 3, increasing=True)}

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        found = {}
        for rows, total in totals.items():
            column = "new_client_guess_risk" if rows == RowSet.UNSEEN else "guess_risk"
            if run.task.classes:
                found[column] = risk_of_guessing(total.sums["classes"])
            else:
                _, mean, square = total.means["powers"]
                found[column] = max(float(square - mean**2), 0.0)
        return found


def risk_of_guessing(class_weights: Array) -> float:
    """Return the error rate of always guessing the class with the largest weight."""
    return float(1 - class_weights.max() / class_weights.sum())
