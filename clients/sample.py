"""One client's rows as a metric sees them."""

from typing import NamedTuple

import numpy as np

from clients.protocol.metric import Metric
from clients.protocol.scores import add_to
from clients.protocol.specs import Array, Arrays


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
