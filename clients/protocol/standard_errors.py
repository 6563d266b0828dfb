"""The standard error of a mean over rows or groups, which are its `units`.

Rows that all agree may just have missed a rare kind of row. So each formula allows for one more
unit with a surprising value, and none gives 0.
"""

import math
from typing import TypeVar

from clients.protocol.arrays import Array

Values = TypeVar("Values", float, Array)
LARGE_ERROR = 9
"""A surprise among squared errors, in units of their mean: an error of three deviations."""


def error_of_a_mean(variance: Values, units: Values, surprise: Values | float) -> Values:
    """Return a mean's standard error, where one more value might lie `surprise` from the mean."""
    return ((abs(variance) + surprise**2 / units) / units) ** 0.5


def error_of_a_share(share: Values, units: Values) -> Values:
    """Return the standard error of a mean of values that are 0 or 1."""
    return error_of_a_mean(share * (1 - share), units, surprise=1.0)


def units_of_a_share(share: float, error: float) -> float:
    """Return the number of units at which `error_of_a_share` gives this error."""
    variance = share * (1 - share)
    return (variance + math.hypot(variance, 2 * error)) / (2 * error**2)
