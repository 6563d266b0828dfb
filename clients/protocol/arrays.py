"""Named arrays, and adding them up."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]


def read_only(array: Array) -> Array:
    """Return a view of `array` that cannot be written through."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def add_to(totals: Arrays, arrays: Arrays, weight: float = 1.0) -> None:
    """Add named arrays to their running sums."""
    for name, array in arrays.items():
        weighted = np.multiply(array, weight, dtype=np.float64)
        totals[name] = totals[name] + weighted if name in totals else weighted


def group_means(values: Array, sizes: Array | None) -> Array:
    """Return the mean of each group of values [rows]. Without groups, each row is one."""
    if sizes is None:
        return values
    return np.add.reduceat(values, np.cumsum(sizes) - sizes, dtype=np.float64) / sizes
