"""The cell rule for near copies: inputs that follow from others for all but a few people.

If two tests are missing for the same patients but one, the difference of their sums is that
patient's row. The sums of the inputs' products would show such inputs, but they are also what holds
the row. So the server gets two totals that say less, which `clients/data/near_copies.py` makes:

1. The span of the rows that do not stand out at their site. An input that follows from the earlier
   ones on that span is a suspect, and its residual is what they leave unexplained.
2. The products of the suspects' residuals over all rows, which count the people who have one.

Every matrix has a first row and column for the intercept, and then one for each input.
"""

from collections.abc import Collection, Iterator

import numpy as np

from clients.protocol.arrays import Array

_ZERO = 1e-8


def residuals_of_suspects(span: Array, left_out: Collection[int]) -> Array:
    """Return the matrix that turns a row into the suspects' residuals, and 0 for other inputs."""
    residuals = np.zeros_like(span)
    for at, _, residual in _explained(span, _ZERO, skip=[at + 1 for at in left_out]):
        residuals[:, at] = residual
    return residuals


def near_copies_to_leave_out(products: Array, least: int) -> list[int]:
    """Return the suspects that add fewer than `least` people to the earlier ones, but not none."""
    found = _explained(products, least - 1 + _ZERO, skip=[])
    return [at - 1 for at, people, _ in found if at and people > _ZERO]


def _explained(products: Array, most: float, skip: list[int]) -> Iterator[tuple[int, float, Array]]:
    """Regress each column on the earlier ones that were not yielded, by Gaussian elimination.

    Yield it if its residual sum of squares is at `most`: its place, that sum, and the weights of
    the columns in its residual.
    """
    products, weights = np.array(products, float), np.eye(len(products))
    for at in np.delete(range(len(products)), skip).tolist():
        squares = products[at, at]
        if squares <= most:
            yield at, squares, weights[:, at].copy()
        else:
            slopes = products[at] / squares
            weights -= np.outer(weights[:, at], slopes)
            products -= np.outer(products[:, at], slopes)
