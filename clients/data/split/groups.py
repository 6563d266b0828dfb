"""Rows that belong together, such as one patient's visits.

A group's first row stands for it wherever rows are dealt, reserved, cut into shards or counted.
Only what reads the rows turns those into all of the group's.
"""

import numpy as np

from clients.protocol.arrays import Array


class Groups:
    """The groups among the rows marked in `kept`. `codes` [rows] has each row's group."""

    def __init__(self, codes: Array, kept: Array) -> None:
        rows = np.flatnonzero(kept)
        self._order = rows[np.argsort(codes[rows], kind="stable")]
        _, starts, sizes = np.unique(codes[self._order], return_index=True, return_counts=True)
        firsts = self._order[starts]
        self._starts, self._sizes = np.zeros((2, len(codes)), np.int64)
        self._starts[firsts], self._sizes[firsts] = starts, sizes
        self.is_first: Array = self._sizes > 0

    def sizes(self, firsts: Array) -> Array:
        """Return how many rows each of these groups has."""
        return np.asarray(self._sizes[firsts % len(self._sizes)])

    def members(self, firsts: Array) -> Array:
        """Return their rows, one group after another. A noisy copy's are noisy copies."""
        copy, own = np.divmod(firsts, len(self._sizes))
        sizes = self._sizes[own]
        places = np.repeat(self._starts[own] - (np.cumsum(sizes) - sizes), sizes)
        rows = self._order[places + np.arange(len(places))]
        return np.asarray(rows + np.repeat(copy * len(self._sizes), sizes))
