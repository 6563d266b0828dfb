"""The risk by which `tune` picks among its candidates."""

import numpy as np

from clients.protocol.arrays import Arrays
from clients.protocol.run import Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals


class ValidationRisk(Statistic):
    """The risk on the validation rows, with the class weights of the loss that is trained."""

    reveals = Reveals.ERRORS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        class_weights = rows.host.run.task.class_weights
        risks = rows.risk * np.take(class_weights, rows.labels) if class_weights else rows.risk
        return {"risk": rows.weighted_sum(risks)}

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        return {f"{rows}_risk": float(total.means["risk"]) for rows, total in totals.items()}
