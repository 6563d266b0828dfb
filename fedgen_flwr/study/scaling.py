"""A task's scaling, from sums over the reserved rows. A model stores it, so it must name nobody."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import Counts
from clients.protocol.data import Column, Scaling, Schema

Fit: TypeAlias = Literal["exact", "sgd", "private"]
_PRIVATE_CATEGORY = 2 / 3
"""A dictionary's numbers have deviations above 1, and in the noise would drown the categories."""


class Numbers(NamedTuple):
    """The scaling of the inputs that hold a number, and last of the label; each [numbers].

    One that `is_coarse` is centred on 0, and scaled by a power of ten.
    """

    mean: Array
    deviation: Array
    is_coarse: Array
    decimals: Array

    def rounded(self) -> "Numbers":
        """Centre each input on a number that is written as its values are.

        A gap is filled with the centre. If that had more decimals than the values, those of an
        exact sum would tell the sums over the rows with a gap, even if they are one person's.
        """
        unit = 10.0 ** self.decimals[:-1]
        return self._replace(mean=np.append((self.mean[:-1] * unit).round() / unit, self.mean[-1]))


def has_few_people(sums: Arrays, least: int) -> Array:
    """Mark the numbers whose mean and deviation would give people away."""
    return Counts(*sums["counts"].sum(axis=0)).single_out(least)


def fitted_numbers(sums: Arrays, least: int) -> Numbers:
    """Return the means and deviations of the clients' `ColumnSums`."""
    counts, totals, scatters = sums["moments"].transpose(1, 0, 2)
    count = np.maximum(counts.sum(axis=0), 1)
    mean = totals.sum(axis=0) / count
    between = counts * (totals / np.maximum(counts, 1) - mean) ** 2
    variance = (scatters + between).sum(axis=0) / count
    deviation = np.sqrt(np.where(variance > 1e-26 * mean**2, variance, 1))

    clients, powers, decimals = sums["magnitudes"].sum(axis=0)
    magnitude = 10 ** (powers / np.maximum(clients, 1)).round()
    is_coarse = (has_few_people(sums, least) | ~counts.any(axis=0)) & (clients > 0)
    mean, deviation = np.where(is_coarse, 0, mean), np.where(is_coarse, magnitude, deviation)
    return Numbers(mean, deviation, is_coarse, np.ceil(decimals / np.maximum(clients, 1)))


def declared_numbers(schema: Schema, label: Column | None) -> Numbers:
    """Centre each number on its usual range, and scale it by a quarter of that range."""
    ranges = [column.usual for column in schema.columns if column.usual]
    low, high = np.array([*ranges, (-2, 2) if schema.classes or not label else label.usual]).T
    decimals = np.array([max(map(_decimals, ends)) for ends in zip(low, high, strict=True)])
    return Numbers((low + high) / 2, (high - low) / 4, np.zeros(len(low), bool), decimals)


def _decimals(number: float) -> int:
    return len(np.format_float_positional(number).partition(".")[2])


def scalings(numbers: Numbers, schema: Schema, fit: Fit) -> tuple[Scaling, Scaling]:
    """Return the scaling of the inputs and of the label.

    A category's share may be that of one person, so categories are centred as if they were equally
    common. An exact solver needs no centring, and a row without a category then has only zeros.
    """
    mean, deviation = numbers.mean[:-1], numbers.deviation[:-1]
    if schema.columns:
        mean, deviation = np.zeros(schema.shape), np.ones(schema.shape)
        mean[schema.number_inputs] = numbers.mean[:-1]
        deviation[schema.number_inputs] = numbers.deviation[:-1]
        for start, stop in schema.category_inputs:
            mean[start:stop] = 0 if fit == "exact" else 1 / (stop - start)
            deviation[start:stop] = _PRIVATE_CATEGORY if fit == "private" else 1
    inputs = Scaling(tuple(mean.tolist()), tuple(deviation.tolist()))
    return inputs, Scaling((float(numbers.mean[-1]),), (float(numbers.deviation[-1]),))
