"""The sums over the reserved rows from which the server scales the columns."""

from dataclasses import dataclass

import numpy as np

from clients.data.cell_rule import blurred, count_values
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import UNUSUAL, Counts, is_small
from clients.protocol.errors import InputError
from clients.protocol.job import weights_of_rows
from clients.protocol.statistic import Reveals, Sample, Statistic

_MOST_DECIMALS = 12


@dataclass(frozen=True)
class ColumnSums(Statistic):
    """Sums of the inputs that hold a number, and last of a regression's label.

    - 'moments' [3, numbers]: the values' count, their sum, and their scatter about their mean.
      A total has their sum of squares in the last place, since scatters cannot be added.
    - 'counts' [fields, numbers]: those of `cells.Counts`.
    - 'magnitudes' [3, numbers]: whether any is not 0, their power of ten, and their decimals.
    - 'classes' [classes]: the count of each, if it `counts_classes`. A group counts once.

    A total has the moments only of the numbers that the server has `given` as safe. `least` is the
    count below which the server takes a cell to be small.
    """

    least: int = 0
    counts_classes: bool = False
    reveals = Reveals.COLUMNS
    title = "each number's count, sum, spread and power of ten, among the rows kept for scaling"

    def add_up(self, rows: Sample) -> Arrays:
        sums = dict(self.of_client(rows))
        count, total, scatter = sums["moments"]
        squares = scatter + total**2 / np.maximum(count, 1)
        is_safe = rows.host.given["column sums"].get("is_safe", False)
        return sums | {"moments": np.array([count, total, squares]) * is_safe}

    def of_client(self, rows: Sample) -> Arrays:
        schema, host, x, whose = rows.schema, rows.host, rows.inputs, rows.people
        label = np.zeros(len(x)) if schema.classes else rows.labels
        if schema.columns:
            values = np.column_stack([x[:, schema.number_inputs], label]).astype(np.float64)
        else:  # images are summed by channel, and each pixel counts as a row
            pixels = x.reshape(-1, x.shape[-1]).astype(np.float64)
            values, whose = np.column_stack([pixels, np.resize(label, len(pixels))]), None
        counts, moments = count_values(values, whose), _moments(values)
        if host.is_masked:
            counts[UNUSUAL] = blurred(counts[UNUSUAL], self.least, values)
        classes = np.arange(len(schema.classes) if self.counts_classes else 0)
        is_class = (rows.labels[:, None] == classes).astype(float)
        if least := host.least_alone:
            is_kept_back = Counts(*counts).single_out(least)
            moments[:, is_kept_back] = counts[:] = 0
            if is_small(Counts(*count_values(is_class, rows.people)).non_zero, least).any():
                raise InputError(
                    f"Among the rows reserved for scaling, a class has fewer than min-count="
                    f"{least}, and class-weight would give them away. Set secure-sums=true, or do "
                    "without it."
                )
        return {
            "moments": moments,
            "counts": counts,
            "magnitudes": _magnitudes(values),
            "classes": weights_of_rows(rows.labels, rows.groups, ()) @ is_class,
        }


def _moments(x: Array) -> Array:
    """Return [3, columns]: the values' count, their sum, and their scatter about their mean."""
    count, total = (~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)
    return np.array([count, total, np.nansum((x - total / np.maximum(count, 1)) ** 2, axis=0)])


def _magnitudes(x: Array) -> Array:
    """Return [3, columns]: whether any value is not 0, their power of ten, and their decimals."""
    sizes = np.nan_to_num(np.abs(x))
    count = np.count_nonzero(sizes, axis=0)
    means = np.where(count, sizes.sum(axis=0) / np.maximum(count, 1), 1)
    decimals = np.zeros(x.shape[1])
    for tried in range(_MOST_DECIMALS):
        open_ = sizes[:, decimals == tried]
        is_exact = np.isclose(open_.round(tried), open_, rtol=2e-7, atol=0)  # as float32 allows
        decimals[decimals == tried] += ~is_exact.all(axis=0)
    return np.array([count > 0, np.log10(means).round(), decimals])
