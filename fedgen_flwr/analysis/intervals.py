"""A figure with its 95% interval, and the formulas for it. docs/intervals.md has their coverage."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.arrays import Array
from clients.protocol.run import RowSet
from clients.protocol.standard_errors import units_of_a_share
from clients.protocol.statistic import Limits

_NORMAL = float(special.ndtri(0.975))
"""A 95% interval reaches so many standard errors to each side."""
_FEW_EVENTS = 3.5
_FOR_SKEW = 0.4
"""The error of Student's interval under skew falls with the root of the number of clients."""
_TRIALS_OF_TRUST = 10
"""The variance that follows from the number of rows counts as much as so many trials."""


@dataclass(frozen=True)
class Estimate:
    """A mean over trials and its 95% interval, whose ends are NaN if there is none."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    trials: int = 0

    @property
    def figures(self) -> tuple[float, float, float]:
        """The mean, the low end and the high end."""
        return self.mean, self.low, self.high

    @property
    def sign(self) -> int:
        """1 or -1 if the interval excludes zero, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    @property
    def reach(self) -> float:
        """How far the interval extends from the mean, on its longer side."""
        return float(np.fmax(self.high - self.mean, self.mean - self.low))

    @property
    def is_symmetric(self) -> bool:
        """Whether the interval can be written with ±."""
        return not abs(self.high + self.low - 2 * self.mean) > 1e-6 * self.reach + 1e-12

    def within(self, lowest: float, highest: float) -> "Estimate":
        """Cut the interval where it leaves the values that the figure can have."""
        low, high = np.clip([self.low, self.high], min(lowest, self.mean), max(highest, self.mean))
        return replace(self, low=float(low), high=float(high))

    def covering(self, low: float, high: float) -> "Estimate":
        """Widen the interval so that it contains these ends, unless they are NaN."""
        return replace(
            self, low=float(np.fmin(self.low, low)), high=float(np.fmax(self.high, high))
        )

    def moved_to(self, mean: float) -> "Estimate":
        """Return the estimate of a figure that differs from this one by a known amount."""
        return Estimate(
            mean, self.low + mean - self.mean, self.high + mean - self.mean, self.trials
        )

    def less(self, other: "Estimate") -> "Estimate":
        """Return the difference from an independent estimate, each end by itself."""
        mean = self.mean - other.mean
        down = math.hypot(self.mean - self.low, other.high - other.mean)
        up = math.hypot(self.high - self.mean, other.mean - other.low)
        return Estimate(mean, mean - down, mean + up, min(self.trials, other.trials))

    def __neg__(self) -> "Estimate":
        return Estimate(-self.mean, -self.high, -self.low, self.trials)

    def __str__(self) -> str:
        if np.isnan(self.high):
            return number(self.mean)
        if self.is_symmetric:
            return f"{number(self.mean, self.reach)} ± {number(self.reach, self.reach)}"
        mean, low, high = (number(value, self.reach) for value in self.figures)
        return f"{mean} ({low} to {high})"


def number(value: float, precision: float | None = None) -> str:
    """Write a figure to three digits, or to two digits of `precision`."""
    if np.isnan(value):
        return "–"
    size = abs(precision or value)
    if abs(value) >= 1e9 or 1e-12 < max(size, abs(value)) < 1e-6:
        return f"{value:.3g}"
    power = math.floor(math.log10(size)) if size > 1e-12 else 0
    has_precision = precision is not None and precision > 1e-12
    decimals = min(1 - power if has_precision else max(2 - power, 0), 7)
    return f"{round(float(value), decimals) + 0.0:.{max(decimals, 0)}f}"


def as_columns(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Return named estimates as a part of a table's row, with `_low` and `_high` after each."""
    row: dict[str, float] = {}
    for name, found in estimates.items():
        row |= {name: found.mean, f"{name}_low": found.low, f"{name}_high": found.high}
    return row


def t_quantile(trials: int, tail: float) -> float:
    """Return the value that Student's t exceeds with probability `tail`."""
    return float(special.stdtrit(trials - 1, 1 - tail))


def estimate(values: Array, overlap: float = 0.0, among: int = 1, floor: float = 0.0) -> Estimate:
    """Return the mean and Student's interval of one value a trial, leaving out NaN.

    Trials that all agree show no certainty, so without a floor they have no interval.

    Args:
        overlap: Held-out rows over training rows, for Nadeau and Bengio's correction (Machine
            Learning 52, 2003) of trials that split the same rows; 0 leaves it out.
        among: So many such intervals hold all at once, by Bonferroni's correction.
        floor: The least variance that the trials are taken to have; NaN is none.
    """
    values = values[~np.isnan(values)]
    mean, trials = float(values.mean()) if len(values) else np.nan, len(values)
    if trials < 2 or not (np.ptp(values) > 1e-12 * abs(mean) or floor > 0):
        return Estimate(mean, trials=trials)
    variance = np.fmax(values.var(ddof=1), floor) * (1 / trials + overlap)
    half = t_quantile(trials, 0.025 / among) * math.sqrt(variance)
    return Estimate(mean, mean - half, mean + half, trials)


def paired_floor(difference: Array | float, units: float) -> Array:
    """Return the least variance of a difference in rates: the two differ on that share of rows."""
    return np.asarray((np.abs(difference) + 2 / units) / units)


def typical_error(table: pd.DataFrame, column: str, rows: str = "") -> float:
    """Return the root mean square of the standard errors of a column on these rows, or NaN."""
    if f"{column}_se" not in table:
        return math.nan
    errors = table[f"{column}_se"].to_numpy(float)
    if f"{column}_degrees" in table:  # an error from few values is widened to Student's
        errors = errors * special.stdtrit(table[f"{column}_degrees"].to_numpy(), 0.975) / _NORMAL
    errors = errors[~np.isnan(errors)]
    if rows == RowSet.TRAINED:  # other training rows would give another model too
        errors = errors * math.sqrt(2)
    return math.sqrt(errors @ errors / len(errors)) if len(errors) else math.nan


def of_trained_models(values: Array, error: float, share: float, limits: Limits) -> Estimate:
    """Return the mean figure of the models that were trained, one a trial, leaving out NaN.

    Args:
        error: One trial's standard error, which its scored rows give.
        share: The part of all rows that a trial scores; 1 if every trial scores the same.
    """
    values = values[~np.isnan(values)]
    if not (trials := len(values)):
        return estimate(values)
    # However the trials depend on each other, their mean is as precise as one of them.
    variance = error**2
    if share < 1:
        from_rows = error**2 * (1 - share)
        seen = _TRIALS_OF_TRUST * from_rows + trials * values.var()
        between = max(from_rows, seen / (_TRIALS_OF_TRUST + trials - 1))
        variance = min(variance, between * (1 / trials + share / (1 - share)))
    mean = float(values.mean())
    return Estimate(mean, *_ends(mean, error, _NORMAL * math.sqrt(variance), limits), trials)


def over_clients(
    found: Estimate,
    values: Array,
    weights: Array,
    limits: Limits = (-math.inf, math.inf),
    among: int = 1,
    floor: float = 0.0,
) -> Estimate:
    """Widen an interval to Student's over distinct clients, which have these values and weights.

    A few clients seldom include one of the rare bad ones, so it leans away from a near limit too.
    `floor` is the least standard error that the mean is taken to have.
    """
    is_known = ~np.isnan(values)
    if (clients := int(is_known.sum())) < 2:
        return found
    shares = weights[is_known] / weights[is_known].sum()
    error = float(values[is_known].std(ddof=1) * np.linalg.norm(shares))
    if not (error := max(error, floor)) > 0:
        return found
    half = t_quantile(clients, 0.025 / among) * error
    found = found.covering(found.mean - half, found.mean + half)
    if not math.isfinite(limits[0]):
        return found
    low, high = _ends(found.mean, error, half * (1 + _FOR_SKEW / math.sqrt(clients)), limits)
    return found.covering(low, high)


def _least_share(share: float, units: float) -> float:
    """Return Wilson's lower end. For up to three events that is too high, so Poisson's is taken.

    That is the modification of Brown, Cai and DasGupta.
    """
    pull, events = _NORMAL**2 / units, share * units
    wilson = (share + pull / 2 - math.sqrt(pull * share * (1 - share) + pull**2 / 4)) / (1 + pull)
    if 0 < events <= _FEW_EVENTS:
        return min(wilson, float(special.gammaincinv(events, 0.05)) / units)
    return wilson


def _ends(mean: float, error: float, half: float, limits: Limits) -> tuple[float, float]:
    """Return an interval that would be mean ± half, were it far from the limits.

    Between two limits it is Wilson's, and above one it is on a logarithmic scale.
    """
    lowest, highest = limits
    if not error > 0:
        return np.nan, np.nan
    if math.isfinite(span := highest - lowest):
        share = min(max((mean - lowest) / span, 0), 1)
        units = units_of_a_share(share, error / span) * (_NORMAL * error / half) ** 2
        return (
            min(lowest + span * _least_share(share, units), mean),
            max(highest - span * _least_share(1 - share, units), mean),
        )
    if math.isfinite(lowest):
        height = mean - lowest + error  # so that a figure at the limit has an interval too
        return mean + height * math.expm1(-half / height), mean + height * math.expm1(half / height)
    return mean - half, mean + half
