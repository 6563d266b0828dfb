"""The training rows' margins, as the PAC-Bayes certificate of a linear model needs them."""

from functools import cache

import numpy as np
from scipy import special

from clients.data.split.row_sets import shard_start
from clients.learners.base import NORMALISED_MARGIN
from clients.protocol.arrays import Array, Arrays
from clients.protocol.statistic import Reveals, Sample, Statistic

# These grids are fixed before any data are seen; the bound pays for each shift and each prior.
SCALES = np.array([2 ** (quarter / 4) for quarter in range(4, 28)])
SHIFTS = np.array([0.0, 0.7, 1.4])
CUTS = (0.0, 0.3, 0.5)
_BINS = 2048


class MarginTails(Statistic):
    """The clients' weighted means of Φ(shift - scale * margin), [cuts, scales, shifts].

    Each of `CUTS` covers the training rows from that share of a client's shards onwards.
    """

    reveals = Reveals.HITS  # the margins' signs are the errors
    title = "sums of the training rows' margins, for a certificate"
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        clients, sizes = rows.host.clients, rows.sizes
        # Rounding a margin down can only raise the bound. The 0.02 allows for float32 sums.
        bins = np.floor((rows.losses[NORMALISED_MARGIN] + 1) * (_BINS / 2) - 0.02).astype(np.int64)
        bins = bins.clip(0, _BINS)
        position = np.arange(len(bins)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        counts = np.zeros((len(CUTS), _BINS + 1))
        for at, cut in enumerate(CUTS):
            if at and rows.host.is_masked:  # the later cuts weigh each site's rows differently
                break
            starts = shard_start(sizes, (cut * clients.shards).astype(np.int64), clients.shards)
            weights = np.repeat(clients.weight / np.maximum(sizes - starts, 1), sizes)
            is_late = position >= np.repeat(starts, sizes)
            counts[at] = np.bincount(bins, weights * is_late, _BINS + 1)
        return {"tails": (counts @ _tail_table()).reshape(len(CUTS), len(SCALES), len(SHIFTS))}


@cache
def _tail_table() -> Array:
    """Return Φ(shift - scale * margin) at the lower edge of each bin, [bins, scales * shifts]."""
    edges = np.linspace(-1, 1, _BINS + 1)
    z = np.multiply.outer(edges, SCALES)[..., None] - SHIFTS
    return special.ndtr(-z).reshape(len(edges), -1)
