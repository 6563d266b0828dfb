"""Gaussian differential privacy (Dong, Roth and Su, JRSS B 84, 2022), in which μ² adds up.

A row whose clipped gradient is in T steps, each with noise of σ times the clipping length, has
μ = √T / σ. No credit is taken for sampling, since batches are shuffled and not drawn by Poisson.
"""

import math
from collections.abc import Callable
from functools import cache

from scipy import special

USUAL_DELTA = 1e-5


def delta_for(rows: int) -> float:
    """Return the δ of a run with so many training rows."""
    return min(USUAL_DELTA, 1 / (10 * rows))


def delta_at(epsilon: float, mu: float) -> float:
    """Return δ(ε) = Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2), which is exact."""
    second = math.exp(epsilon + special.log_ndtr(-epsilon / mu - mu / 2))
    return float(special.ndtr(-epsilon / mu + mu / 2) - second)


@cache
def mu_for(epsilon: float, delta: float) -> float:
    """Return the largest μ that is (ε, δ)-private."""
    return _turning_point(lambda mu: delta_at(epsilon, mu) > delta)[0]


@cache
def epsilon_of(mu: float, delta: float) -> float:
    """Return the smallest ε for which μ is (ε, δ)-private."""
    return _turning_point(lambda epsilon: delta_at(epsilon, mu) <= delta)[1] if mu else 0.0


def _turning_point(holds: Callable[[float], bool]) -> tuple[float, float]:
    """Return the numbers just below and just above the one from which something holds.

    A root finder would give one number on either side, and an ε must never be understated.
    """
    low, high = 1e-9, 1e9
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high
