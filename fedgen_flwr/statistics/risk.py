"""The risk: the error rate of a classifier, or the squared error of a regression."""

from dataclasses import dataclass

from clients.protocol.arrays import Arrays
from clients.protocol.model import Task
from clients.protocol.run import RowSet, Run
from clients.protocol.standard_errors import LARGE_ERROR, Values, error_of_a_mean, error_of_a_share
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals

_BEYOND = "beyond_tolerance"


@dataclass(frozen=True)
class Risk(Statistic):
    """The mean risk under this `name`, and with a `tolerance`, the share of errors above it."""

    name: str = "risk"
    tolerance: float = 0.0
    reveals = Reveals.ERRORS
    needs_outputs = False

    def _losses(self, rows: Sample) -> Arrays:
        losses = {self.name: rows.risk}
        if self.tolerance:
            losses[_BEYOND] = rows.host.raised(rows.risk > self.tolerance**2, rows.groups)
        return losses

    def add_up(self, rows: Sample) -> Arrays:
        sums = {name: rows.weighted_sum(loss) for name, loss in self._losses(rows).items()}
        task = rows.host.run.task
        tells_its_own_variance = task.classes and rows.groups is None
        if rows.name == RowSet.HELD_OUT and not tells_its_own_variance:
            # In the label's deviations, so that secure sums can hold the squares.
            unit = 1 if task.classes else task.label_scaling.deviation[0] ** 2
            sums["moments"] = rows.moments(rows.risk / unit)
        return sums

    def by_client(self, rows: Sample) -> Arrays:
        losses = {self.name: rows.risk} if rows.name == RowSet.TRAINED else self._losses(rows)
        return {name: rows.client_means(loss) for name, loss in losses.items()}

    def result(self, means: Arrays, units: float) -> Figures:
        # Equal risks must tie, in whatever order their sums were added.
        figures = {name: float(f"{means[name]:.12g}") for name in means if name != "moments"}
        if self.tolerance:
            figures[f"{_BEYOND}_se"] = error_of_a_share(figures[_BEYOND], units)
        return figures

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        return {
            f"{rows}_{self.name}_se": error_of_a_risk(
                figures[f"{rows}_{self.name}"], total.units, run.task, totals
            )
            for rows, total in totals.items()
        }


def error_of_a_risk(risk: Values, units: Values, task: Task, totals: Totals) -> Values:
    """Return the standard error of a risk on so many units, which vary as the held-out ones do."""
    if RowSet.HELD_OUT not in totals or "moments" not in totals[RowSet.HELD_OUT].sums:
        return error_of_a_share(risk, units)
    moments = totals[RowSet.HELD_OUT].sums["moments"]
    mean = float(moments[0, 1] / moments[0, 0])
    variance = float(moments[1] @ [mean**2, -2 * mean, 1] / moments[1, 0])
    if not task.classes:
        return error_of_a_mean(risk**2 * variance / (mean**2 or 1), units, LARGE_ERROR * risk)
    # A group's share of errors varies less than one row's 0 or 1. Few groups may hide how much.
    doubt = float(moments[1, 0] / moments[0, 0] ** 2)
    narrowing = min((variance + doubt) / (mean * (1 - mean) + doubt), 1)
    return error_of_a_share(risk, units / narrowing)
