"""Clipping factors, as arrays and as tensors, equals clipping whole gradients."""

import numpy as np
import pytest
import torch

from clients.learners.clipping import by_group, clipped_sum


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("sizes", [None, np.array([1, 3, 2, 1])])
def test_the_clipped_sum_is_that_of_whole_gradients(convert, sizes):
    rng = np.random.default_rng(0)
    shapes = [(3, 5), (3, 1), (1, 8)]
    factors = [[rng.standard_normal((7, n), np.float32) for n in shape] for shape in shapes]
    factors[0][0][0] = np.inf
    whole = np.hstack([np.einsum("ra,rb->rab", a, b).reshape(7, -1) for a, b in factors])
    gradients = [(convert(a), convert(b)) for a, b in factors]
    if sizes is not None:
        whole = np.array([rows.mean(axis=0) for rows in np.split(whole, np.cumsum(sizes)[:-1])])
        gradients = by_group(gradients, sizes)
    lengths = np.linalg.norm(whole[1:], axis=1, keepdims=True)
    clip = float(np.median(lengths))
    with np.errstate(all="ignore"):
        found = clipped_sum(gradients, clip)
    np.testing.assert_allclose(
        found, (whole[1:] / np.maximum(lengths, clip)).sum(axis=0), atol=1e-5
    )
