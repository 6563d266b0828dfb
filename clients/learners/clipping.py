"""Clipping each row's gradient. The factors may be PyTorch's tensors, and stay on their device."""

import sys
from itertools import pairwise
from typing import Any

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.model import RowGradients

_UNDERFLOW = 1e-30
"""More than the squares that single precision loses, so that no length is taken for too short."""


def by_group(gradients: RowGradients, sizes: Array) -> RowGradients:
    """Return each group's mean gradient, as if the group were one row."""
    xp, means = _library_of(gradients), []
    groups = [slice(*edges) for edges in pairwise([0, *np.cumsum(sizes).tolist()])]
    for left, right in gradients:
        sums = [(left[rows].T @ right[rows]).ravel() for rows in groups]
        means.append((xp.asarray(1 / sizes[:, None], device=left.device), xp.stack(sums)))
    return means


def clipped_sum(gradients: RowGradients, clip: float) -> Array:
    """Return the sum of gradients that are cut to the length `clip`, in units of that length.

    One that is not finite counts as zero, since a run that diverged would give its row away.
    """
    xp = _library_of(gradients)
    gradients = [
        (xp.asarray(left, dtype=xp.float64), xp.asarray(right, dtype=xp.float32))
        for left, right in gradients
    ]
    dot = xp.linalg.vecdot
    lengths = xp.sqrt(sum(dot(a, a) * (dot(b, b) + _UNDERFLOW) for a, b in gradients))
    if not (finite := xp.isfinite(lengths)).all():
        gradients, lengths = [(a[finite], b[finite]) for a, b in gradients], lengths[finite]
    factors, sums = 1 / lengths.clip(min=clip)[:, None], []
    for left, right in gradients:
        shortened = xp.asarray(left * factors, dtype=xp.float32)
        shortened[abs(shortened) < 1e-20] = 0  # subnormal numbers are slow
        sums.append((shortened.T @ right).ravel())
    return np.asarray(xp.asarray(xp.concat(sums), device="cpu"))


def _library_of(gradients: RowGradients) -> Any:
    """Return NumPy or PyTorch, which have the same names for all that is used here."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(gradients[0][0], torch.Tensor) else np
