"""What a model's evaluation comes to: for each client, and in total over the clients.

Studies, measured apps and `evaluate` all make these, and `analysis/risks.py` reads them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from clients.protocol.arrays import Array, Arrays, add_to, group_means
from clients.protocol.cells import is_small
from clients.protocol.histograms import targets_for
from clients.protocol.run import RowSet


@dataclass
class ClientScores:
    """One model's scores on one set of rows, by client. Every array is [clients, ...].

    Attributes:
        rows: How many were scored.
        losses: The sum of each loss over them. That of 'risk' is always there.
        counts: With two classes, the 'positives' among them, and how many of those were 'missed'.
        figures, errors, curves: By metric: its value, its standard error and its curve.
    """

    rows: Array
    losses: Arrays = field(default_factory=dict)
    counts: Arrays = field(default_factory=dict)
    figures: Arrays = field(default_factory=dict)
    errors: Arrays = field(default_factory=dict)
    curves: Arrays = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        rows: Array,
        losses: Arrays,
        positives: Array | None = None,
        groups: Array | None = None,
    ) -> "ClientScores":
        """Sum losses [all rows], in which each client's `rows` follow those of the one before.

        With `groups`, the sizes of one group after another, each group counts as one row.
        """
        starts, has_rows = (np.cumsum(rows) - rows)[rows > 0], rows > 0

        def by_client(values: Array) -> Array:
            sums = np.zeros(len(rows))
            sums[has_rows] = np.add.reduceat(group_means(values, groups), starts, dtype=np.float64)
            return sums

        scores = cls(rows.astype(float), {name: by_client(loss) for name, loss in losses.items()})
        if positives is not None:
            scores.counts["positives"] = by_client(positives)
            scores.counts["missed"] = by_client(positives * losses["risk"])
        return scores

    def tables(self) -> Iterator[Arrays]:
        """Yield all that it has by name, in the order of the fields."""
        yield from (self.losses, self.counts, self.figures, self.errors, self.curves)

    def take(self, clients: slice) -> "ClientScores":
        """Return a copy of some clients' scores."""
        tables = ({name: v[clients].copy() for name, v in table.items()} for table in self.tables())
        return ClientScores(self.rows[clients].copy(), *tables)

    def put(self, clients: Array | slice, scores: "ClientScores") -> None:
        """Enter some clients' scores. The others have NaN under a name that is new."""
        self.rows[clients] = scores.rows
        for whole, part in zip(self.tables(), scores.tables(), strict=True):
            for name, values in part.items():
                if name not in whole:
                    whole[name] = np.full((len(self.rows), *values.shape[1:]), np.nan)
                whole[name][clients] = values

    def means(self, loss: str = "risk") -> Array:
        """Return each client's mean loss; NaN if it has no rows."""
        return self.losses[loss] / np.where(self.rows > 0, self.rows, np.nan)


@dataclass
class Totals:
    """One model's scores on one set of rows, summed over the clients with their weights.

    Attributes:
        weight: That of the clients in `metrics`.
        metrics: By metric, its own sums.
        people: By metric that is a histogram, how many people each bin has; without weights.
        class_sizes: Under 'people', how many each class has, where that must be known first.
        moments: [2, 3], the sums of each row's weight and of its square, times its risk's powers
            0, 1 and 2; where the clients' own scores do not tell the risk's mean and variance.
    """

    weight: float = 0.0
    metrics: dict[str, Arrays] = field(default_factory=dict)
    people: Arrays = field(default_factory=dict)
    class_sizes: Arrays = field(default_factory=dict)
    moments: Array = field(default_factory=lambda: np.zeros((2, 3)))

    def add(self, other: "Totals", weight: float = 1.0) -> None:
        """Add further clients' totals."""
        self.weight += weight * other.weight
        self.moments = self.moments + weight * other.moments
        add_to(self.people, other.people)
        add_to(self.class_sizes, other.class_sizes)
        for name, sums in other.metrics.items():
            add_to(self.metrics.setdefault(name, {}), sums, weight)

    def of_metric(self, name: str) -> Arrays:
        """Return a metric's sums over rows that weigh 1 in all; nothing if there are none.

        There are also none if a client has kept its own back, and sent NaN.
        """
        found = {key: sums / self.weight for key, sums in self.metrics.get(name, {}).items()}
        return {} if any(np.isnan(sums).any() for sums in found.values()) else found


def bin_targets(totals: "TotalsBySet", least: int) -> Arrays:
    """Return, by metric, how to merge bins so that each has `least` of every set's people.

    Unseen clients are left out, since they may be far fewer.
    """
    by_metric: dict[str, list[Array]] = {}
    for rows, own in totals.items():
        if rows != RowSet.UNSEEN:
            for name, people in own.people.items():
                by_metric.setdefault(name, []).append(people)
    return {name: targets_for(sets, least) for name, sets in by_metric.items()}


def has_small_class(totals: "TotalsBySet", least: int) -> bool:
    """Whether some set whose classes were counted has one of fewer than `least` people."""
    sizes = (sizes for own in totals.values() for sizes in own.class_sizes.values())
    return any(is_small(own, least).any() for own in sizes)


ScoresBySet = dict[RowSet, ClientScores]
TotalsBySet = dict[RowSet, Totals]
