"""Merging a histogram's bins until each has enough people, so that none shows a single score.

Bins are merged by their counts without labels. A merged bin's rows all move to one of its bins, so
a histogram keeps its form. `targets` [..., bins] says where each bin's rows go.
"""

from collections.abc import Iterable

import numpy as np

from clients.protocol.arrays import Array, Arrays

_ROUNDING = 1e-6


def merged_bins(people: Array, least: float) -> Array:
    """Number neighbouring bins alike, until each merged bin has `least` people in every set.

    `people` is [sets, bins]. What is left at the end joins the last merged bin.
    """
    below, enough = people.cumsum(axis=1), least - _ROUNDING
    is_first, before = np.zeros(people.shape[1], int), np.zeros(len(people))
    while len(is_first):
        last = max(map(np.searchsorted, below, before + enough))
        if last >= len(is_first) or (below[:, -1] - below[:, last] < enough).any():
            break
        is_first[last + 1], before = 1, below[:, last]
    return is_first.cumsum()


def targets_for(sets: Iterable[Array], least: int) -> Array:
    """Return where bins go, so that each set's people [..., bins] lie in bins of `least`."""
    people = np.array(list(sets))
    histograms = people.reshape(len(people), -1, people.shape[-1])
    targets = []
    for by_set in histograms.transpose(1, 0, 2):
        numbers, total = merged_bins(by_set, least), by_set.sum(axis=0)
        places = np.bincount(numbers, total * np.arange(len(total)))
        targets.append(np.rint(places / np.bincount(numbers, total))[numbers])
    return np.array(targets, np.int32).reshape(people.shape[1:])


def moved(sums: Arrays, targets: Array) -> Arrays:
    """Return histograms [..., bins] with their bins merged."""
    return {name: _moved(histograms, targets) for name, histograms in sums.items()}


def _moved(histograms: Array, targets: Array) -> Array:
    bins = histograms.shape[-1]
    starts = np.arange(0, histograms.size, bins).reshape(*histograms.shape[:-1], 1)
    found = np.bincount((starts + targets).ravel(), histograms.ravel(), histograms.size)
    return found.reshape(histograms.shape)
