"""The risk: the error rate of a classifier, or the squared error of a regression."""

from dataclasses import dataclass

from clients.protocol.arrays import Arrays
from clients.protocol.messages import Sums
from clients.protocol.model import Task
from clients.protocol.run import RowSet, Run
from clients.protocol.standard_errors import LARGE_ERROR, Values, error_of_a_mean, error_of_a_share
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals, totals_named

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
            is_beyond = rows.risk > self.tolerance**2
            losses[_BEYOND] = rows.host.with_small_count_raised(is_beyond, rows.groups)
        return losses

    def add_up(self, rows: Sample) -> Arrays:
        sums = {name: rows.weighted_sum(loss) for name, loss in self._losses(rows).items()}
        task = rows.host.run.task
        is_zero_or_one = task.classes and rows.groups is None
        if rows.name == RowSet.HELD_OUT and self.name == "risk" and not is_zero_or_one:
            # In units of the label's variance, so that secure sums can hold the squares.
            unit = 1 if task.classes else task.label_scaling.deviation[0] ** 2
            sums["moments"] = rows.moments(rows.risk / unit)
        return sums

    def by_client(self, rows: Sample) -> Arrays:
        # clients.csv has the share beyond the tolerance only for rows that are new to the model.
        losses = {self.name: rows.risk} if rows.name == RowSet.TRAINED else self._losses(rows)
        return {name: rows.client_means(loss) for name, loss in losses.items()}

    def result(self, means: Arrays, units: float) -> Figures:
        # Equal risks must tie, in whatever order their sums were added.
        figures = {name: float(f"{means[name]:.12g}") for name in means if name != "moments"}
        if self.tolerance:
            figures[f"{_BEYOND}_se"] = error_of_a_share(figures[_BEYOND], units)
        return figures


def standard_error_of_risk(risk: Values, units: Values, task: Task, totals: Totals) -> Values:
    """Return the standard error of a risk on so many units, which vary as the held-out ones do."""
    if RowSet.HELD_OUT not in totals or "moments" not in totals[RowSet.HELD_OUT].sums:
        return error_of_a_share(risk, units)
    weighted, by_squared_weights = totals[RowSet.HELD_OUT].sums["moments"]
    (weight, weighted_risk, _), squared_weights = weighted, by_squared_weights[0]
    mean = float(weighted_risk / weight)
    variance = float(by_squared_weights @ [mean**2, -2 * mean, 1] / squared_weights)
    if not task.classes:
        return error_of_a_mean(risk**2 * variance / (mean**2 or 1), units, LARGE_ERROR * risk)
    # A group's share of errors varies less than one row's 0 or 1. Few groups may hide how much.
    one_group = float(squared_weights / weight**2)
    narrowing = min((variance + one_group) / (mean * (1 - mean) + one_group), 1)
    return error_of_a_share(risk, units / narrowing)


def standard_errors(run: Run, sums: Sums, figures: Figures) -> Figures:
    """Return `_se` for each risk. A personal one is taken to vary as the global model's does."""
    of_the_global = totals_named("risk", run, sums)
    return {
        f"{rows}_{name}_se": standard_error_of_risk(
            figures[f"{rows}_{name}"], total.units, run.task, of_the_global
        )
        for name in ("risk", "personal_risk")
        for rows, total in totals_named(name, run, sums).items()
    }
