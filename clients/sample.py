"""Rows that a model was scored on: a whole set, and one client's as a metric sees them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clients.protocol.arrays import Array, Arrays, add_to, read_only
from clients.protocol.metric import Metric
from clients.protocol.run import RowSet


class Sample(NamedTuple):
    """Outputs and labels [rows, ...], and the sizes of their groups if they have any."""

    outputs: Array
    labels: Array
    groups: Array | None

    def means(self, metric: Metric) -> Arrays:
        """Return a metric's sums over rows that weigh 1 in all, and each group the same."""
        if self.groups is None:
            sums = metric.sums(self.outputs, self.labels)
            return {key: np.asarray(value) / len(self.labels) for key, value in sums.items()}
        means: Arrays = {}
        size_by_row = np.repeat(self.groups, self.groups)
        for size in np.unique(self.groups):  # a metric takes no weights
            own = size_by_row == size
            add_to(
                means, metric.sums(self.outputs[own], self.labels[own]), 1 / size / len(self.groups)
            )
        return means

    def class_sizes(self, classes: int) -> Array:
        """Return how many rows each class has, or how many groups have a row of it."""
        is_class = self.labels[:, None] == np.arange(classes)
        if self.groups is not None:
            is_class = np.logical_or.reduceat(is_class, np.cumsum(self.groups) - self.groups)
        return np.asarray(is_class.sum(axis=0), float)


@dataclass(frozen=True)
class Scored:
    """One set of a run's rows, of which each client has `sizes`. The next arrays are [rows].

    With `groups`, which has the size of each, `sizes` counts groups.

    Attributes:
        weights: [clients], how much each counts in a sum over this set.
        has_small_class, has_small_cell: Whether a site without masks has too few people in a class,
            or among a class's right or wrong predictions, to send what would tell their number.
    """

    name: RowSet
    sizes: Array
    weights: Array
    labels: Array
    losses: Arrays
    outputs: Array | None
    groups: Array | None
    has_small_class: bool = False
    has_small_cell: bool = False

    def by_client(self) -> Iterator[Sample]:
        """Yield each client's outputs and labels."""
        assert self.outputs is not None
        edges, groups = np.cumsum(self.sizes)[:-1], [None] * len(self.sizes)
        if self.groups is not None:
            edges, groups = np.cumsum([0, *self.groups])[edges], np.split(self.groups, edges)  # type: ignore[assignment]
        pieces = (np.split(read_only(rows), edges) for rows in (self.outputs, self.labels))
        return map(Sample, *pieces, groups)

    def row_weights(self, client_weights: Array) -> Array:
        """Divide each client's weight among its groups, and each group's among its rows."""
        weights = np.repeat(client_weights / np.maximum(self.sizes, 1), self.sizes)
        return weights if self.groups is None else np.repeat(weights / self.groups, self.groups)
