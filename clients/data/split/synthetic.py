"""Linear regression with a parameter for each client, where excess risks are known exactly."""

import math

import numpy as np

from clients.data.split.dealing import ClientRows, Dealt
from clients.data.split.pool import Rows
from clients.protocol.arrays import Array
from clients.protocol.run import Partition, dealt_names, is_dealt_unseen
from clients.protocol.seeds import Purpose, stream

HELD_OUT_ROWS = 50
COMMON = ""
"""The name under which `Dealt.optima` has the mean of all possible clients' parameters."""

_WEIBULL_SHAPES = {"exponential": 1.0, "weibull": 0.5}


def unit_noise(rng: np.random.Generator, tail: str, count: int) -> Array:
    """Draw symmetric noise of variance 1: Gaussian, Laplace, or Weibull of shape 1/2."""
    if tail == "gaussian":
        return rng.standard_normal(count)
    shape = _WEIBULL_SHAPES[tail]
    uniform = 2 * rng.random(count) - 1
    size = (-np.log1p(-np.abs(uniform))) ** (1 / shape)
    return np.sign(uniform) * size / math.sqrt(math.gamma(1 + 2 / shape))


def table_bytes(deal: Partition) -> int:
    """Return about how much memory the rows of all clients take, with their labels and indices."""
    return (deal.K + deal.unseen) * (deal.n + HELD_OUT_ROWS) * (4 * deal.dimension + 32)


def deal_regression(deal: Partition, trial: int, only: frozenset[str] | None = None) -> Dealt:
    """Draw x ~ N(0, I) and y = <θ_k, x> + noise, with E|θ_k - θ|² = spread² and |θ| = 1.

    A client's rows do not depend on K, and a larger n only adds rows, so sweeps are paired.
    With a drift, θ_k moves that far from a client's first row to its last, along the first axis.
    The table has the clients that are named in `only`, or else all.
    """
    d = deal.dimension
    optima = {COMMON: np.full(d, 1 / math.sqrt(d))}
    names = sorted(only) if only else dealt_names(deal.unseen, unseen=True) + dealt_names(deal.K)
    inputs, labels, dealt, first = [], [], {}, 0
    for name in names:
        n = 0 if is_dealt_unseen(name) else deal.n
        held = HELD_OUT_ROWS if deal.spare is None or not n else deal.spare
        count = held + n
        rng = stream(deal.seed, Purpose.OPTIMUM, trial, client=name)
        optima[name] = optima[COMMON] + deal.spread / math.sqrt(d) * rng.standard_normal(d)
        inputs.append(rng.standard_normal((count, d), np.float32))
        noise_rng = stream(deal.seed, Purpose.LABEL_NOISE, trial, client=name)
        noise = deal.label_noise * unit_noise(noise_rng, deal.tail, count)
        moved = np.linspace(0, deal.drift, count) * inputs[-1][:, 0]
        labels.append(inputs[-1] @ optima[name] + noise - moved)
        rows = np.arange(first, first + count)
        first += count
        parts = (rows[:n], rows[n:]) if deal.in_time else (rows[held:], rows[:held])
        dealt[name] = ClientRows(*parts)
    table = Rows((deal, trial, only), np.concatenate(inputs), np.concatenate(labels))
    share = len(names) / (deal.K + deal.unseen)
    return Dealt(table, lambda name, _: dealt[name], {} if deal.drift else optima, share)
