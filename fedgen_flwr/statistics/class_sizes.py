"""How many people each class has."""

import numpy as np

from clients.protocol.arrays import Arrays
from clients.protocol.statistic import Reveals, Sample, Statistic


class ClassSizes(Statistic):
    """In total, the people with a row of each class. By client, each person's first row counts."""

    reveals = Reveals.LABELS
    title = "how many of the scored rows each class has"

    def add_up(self, rows: Sample) -> Arrays:
        is_class = rows.labels[:, None] == np.arange(len(rows.schema.classes))
        is_class &= rows.row_weights[:, None] > 0
        if rows.groups is not None:
            is_class = np.logical_or.reduceat(is_class, rows.first_rows)
        return {"people": is_class.sum(axis=0)}

    def by_client(self, rows: Sample) -> Arrays:
        """Return [clients, classes]. A regression has one class."""
        classes = len(rows.schema.classes)
        counts = np.zeros((len(rows.sizes), classes or 1), int)
        labels = rows.labels[rows.first_rows] if classes else np.zeros((), int)
        np.add.at(counts, (np.repeat(np.arange(len(counts)), rows.sizes), labels), 1)
        return {"people": counts}
