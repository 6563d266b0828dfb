"""The masked sums from which `study/patients.py` makes the table of all sites' people together.

A person with several rows counts once, with the first. The arrays have an entry for everyone, and
then one for each class: those are the `groups`. The server says which of them it may have.
"""

from dataclasses import dataclass

import numpy as np

from clients.data.cell_rule import blurred, count_cells, spread
from clients.protocol.arrays import Array, Arrays, add_to
from clients.protocol.cells import UNUSUAL
from clients.protocol.run import RowSet
from clients.protocol.statistic import Reveals, Sample, Statistic


@dataclass(frozen=True)
class PatientSums(Statistic):
    """Sums over all rows, each times the array of its name that the server has `given`.

    - 'spread': the rows of a `cells.Spread`.
    - 'counts' [3, groups, fields, entries]: the `cells.Counts` of the table's rows, of those by
      which they differ from the trained rows, and of those that are held out.
    - 'moments' [groups, 2, inputs and the label]: the sums of the values and of their squares, each
      less its centre.
    """

    least: int = 0
    reveals = Reveals.INPUTS
    title = "each column's counts, sum and sum of squares over all rows, and in each class"

    def add_up(self, rows: Sample) -> Arrays:
        given, sums = rows.host.given["patient sums"], Arrays()
        for site in rows.clients():
            add_to(sums, {name: self._of_site(site, name) * given[name] for name in given})
        return sums

    def _of_site(self, rows: Sample, name: str) -> Array:
        host, task, x, y = rows.host, rows.host.run.task, rows.inputs, rows.labels
        whose = np.arange(len(y)) if rows.people is None else rows.people
        is_first = np.isin(range(len(y)), np.unique(whose, return_index=True)[1])
        groups = [np.ones(len(y), bool), *(y == label for label in range(task.classes))]
        if name == "spread":
            return spread(x[is_first], rows.schema, task.scaling)
        if name == "moments":
            values = np.column_stack([x, y]) - [*task.scaling.mean, *task.label_scaling.mean]
            powers = np.array([values, values**2])
            return np.array([np.nansum(powers[:, own & is_first], axis=1) for own in groups])
        is_trained, is_held = (host.are_in(rows, own) for own in (RowSet.TRAINED, RowSet.HELD_OUT))
        parts = is_first, is_first != is_trained, is_first & is_held
        marks = [part & group for part in parts for group in groups]
        counts = np.array([count_cells(x[own], y[own], whose[own], rows.schema) for own in marks])
        counts[:, UNUSUAL] = blurred(counts[:, UNUSUAL], self.least, x)
        return counts.reshape(len(parts), len(groups), *counts.shape[1:])
