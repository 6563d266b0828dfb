"""The sums by which the cell rule finds the inputs that an exact solver must leave out.

`protocol/cells.py` and `protocol/near_copies.py` explain them.
"""

from dataclasses import dataclass

import numpy as np

from clients.data.cell_rule import blurred, count_cells, spread
from clients.data.near_copies import left_out_alone, residual_products, usual_span
from clients.learners.effects import fitted_rows
from clients.learners.registry import family_of
from clients.protection.policy import UNLESS_REVEALING
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import UNUSUAL
from clients.protocol.errors import InputError
from clients.protocol.model import Task
from clients.protocol.statistic import Reveals, Sample, Statistic


@dataclass(frozen=True)
class CellCounts(Statistic):
    """One `step` of the cell rule: the 'spread', the 'counts', the 'span' or the 'products'.

    A site without masks takes all the steps by itself, and sends the inputs to be 'left out'.
    `least` is the count below which the server takes a cell to be small.
    """

    step: str = "counts"
    least: int = 0
    reveals = Reveals.COLUMNS
    title = (
        "how many training rows have each category, class, gap and unusual value, which inputs "
        "vary here, and which follow from others; without masks, only which inputs to leave out"
    )

    def add_up(self, rows: Sample) -> Arrays:
        task, least = rows.host.run.task, rows.host.least_alone
        if not least:
            return {self.step: np.sum([*map(self._of_site, rows.clients())], axis=0)}
        own = rows.inputs, rows.labels, rows.people
        left_out = left_out_alone(*own, rows.schema, task.scaling, least)
        return {"left out": np.isin(range(task.inputs), left_out)}

    def _of_site(self, rows: Sample) -> Array:
        """Return one client's sums. In all but the counts, the outcome has no say."""
        host, task = rows.host, rows.host.run.task
        fills_gaps = family_of(host.run.training.model).makes_predictions
        if self.step == "counts":
            return self._counts(rows, fills_gaps=fills_gaps)
        if not fills_gaps:
            rows = rows.take(np.flatnonzero(~np.isnan(rows.inputs).any(axis=1)))
        if self.step == "spread":
            return spread(rows.inputs, rows.schema, task.scaling)
        if self.step == "span":
            return usual_span(rows.inputs, rows.people, task.scaling, self.least)
        residuals = host.given["cell counts"]["residuals"]
        return residual_products(rows.inputs, rows.people, task.scaling, residuals)

    def _counts(self, rows: Sample, *, fills_gaps: bool) -> Array:
        host, task = rows.host, rows.host.run.task
        if task.has_sites and not host.admits_revealing:
            _refuse_effects_of_few_counts(task, rows.inputs, rows.labels)
        fitted = rows if fills_gaps else rows.take(fitted_rows(rows.inputs, rows.labels, task))
        counts = count_cells(fitted.inputs, fitted.labels, fitted.people, rows.schema)
        if host.is_masked:
            # A fit within sites skips one without events, which any exact total would name.
            hidden = slice(None) if task.has_sites else UNUSUAL
            counts[hidden] = blurred(counts[hidden], self.least, rows.inputs)
        return counts


def _refuse_effects_of_few_counts(task: Task, x: Array, y: Array) -> None:
    """Refuse a fit within sites whose result so few counts decide that one can try them all."""
    if not task.classes and len(np.unique(y)) <= 2:
        raise InputError(
            "For a label with two values, the standard errors of differences within sites would "
            "tell each site's count of events. Leave out classes=none, to get odds ratios. "
            + UNLESS_REVEALING
        )
    has_two_values = len(np.unique(x[~np.isnan(x[:, 0]), 0])) <= 2
    if task.classes and len(task.columns) == 1 and has_two_values:
        raise InputError(
            "The exact odds ratios of a single column of categories or of two values would tell "
            "each site's count of events. Adjust for a column of numbers too, such as age. "
            + UNLESS_REVEALING
        )
