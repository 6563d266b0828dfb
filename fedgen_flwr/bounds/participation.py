"""The bounds of Hu, Li and Liu (HLL23), on clients that never take part.

As in that paper, `m` is the number of clients (our K) and `n` the rows of each. The results on
excess risks concern the exact minimiser of the empirical risk.
"""

from math import e, log, sqrt
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from clients.protocol.ranges import Amount, Inside, Positive
from fedgen_flwr.bounds.base import Bound, Count, formula, require

UpToHalf: TypeAlias = Annotated[float, Field(gt=0, le=0.5)]
BelowHalf: TypeAlias = Annotated[float, Field(gt=0, lt=0.5)]
UpToOne: TypeAlias = Annotated[float, Field(gt=0, le=1)]

_UNIFORM = "every model's generalization error, with probability 1 - delta"


def _sum(kind: Literal["number", "rate"], bounds: str, **terms: float) -> Bound:
    return Bound(sum(terms.values()), kind, bounds, terms)


@formula("excess-rate")
def excess_risk_rate(m: Count, n: Count, d: Count, b: Positive = 1, delta: Inside = 0.05) -> Bound:
    """The slow rate of the excess risk for a loss in [0, b] of VC dimension `d` (Theorem 1).

        b (√d + sqrt(ln(1/delta) / 2)) (1/sqrt(mn) + 1/√m)

    The theorem's two unknown constants are set to 1.

    >>> round(excess_risk_rate(m=40, n=20, d=10).value, 3)
    0.849
    """
    size = b * (sqrt(d) + sqrt(log(1 / delta) / 2))
    return _sum("rate", "the excess risk", rows=size / sqrt(m * n), clients=size / sqrt(m))


@formula("two-level-rademacher")
def two_level_rademacher(
    rad_mn: Amount, rad_m: Amount, m: Count, n: Count, b: Positive = 1, delta: Inside = 0.05
) -> Bound:
    """Rademacher bound on the unseen risk less the empirical risk (Lemmas 1 and 2).

        2 rad_mn + 3b sqrt(ln(2/delta) / (2mn)) + 2 rad_m + 3b sqrt(ln(2/delta) / (2m))

    `rad_mn` and `rad_m` bound the loss class's empirical complexity on all rows, and on one row
    of each client. The lemmas print ln(1/delta) and absolute values; the proofs give this form.

    >>> round(two_level_rademacher(rad_mn=0.01, rad_m=0.1, m=100, n=100).value, 3)
    0.668
    """
    deviation = 3 * b * sqrt(log(2 / delta) / 2)
    return _sum(
        "number",
        "every model's unseen risk less its empirical risk, with probability 1 - 2 delta",
        rows=2 * rad_mn + deviation / sqrt(m * n),
        clients=2 * rad_m + deviation / sqrt(m),
    )


@formula("fast-rate")
def fast_rate(N: Count, p: Positive = 1, beta: UpToOne = 1, delta: Inside = 0.05) -> Bound:
    """The fast rate under a Bernstein condition of exponent `beta` (Theorems 2 and 3).

        (ln^p(N) / N)^(1/(2 - beta)) + (ln(1/delta) / N)^(1/(2 - beta))

    `p` is the exponent of the log covering numbers. N = mn gives the semi-excess risk, and
    N = m what the excess risk adds to it.

    >>> round(fast_rate(N=800).value, 4)
    0.0121
    """
    power = 1 / (2 - beta)
    terms = {"complexity": (log(N) ** p / N) ** power, "confidence": (log(1 / delta) / N) ** power}
    return _sum("rate", "the semi-excess risk (N = mn), or the rest of the excess (N = m)", **terms)


@formula("small-ball-distance")
def small_ball_distance(
    omega: Amount, N: Count, iota: Annotated[float, Field(gt=0, lt=0.25)]
) -> Bound:
    """Distance between minimisers under a sub-Weibull squared loss (Theorems 4 and 5).

        2 max(omega, N^(iota - 1/4))

    `omega` is the critical radius of the Rademacher process. N is mn in Theorem 4, whose
    hypothesis on Q_m should read Q_mn, and m in Theorem 5.

    >>> round(small_ball_distance(omega=0.05, N=10000, iota=0.1).value, 3)
    0.502
    """
    terms = {"radius": omega, "sample": N ** (iota - 0.25)}
    return Bound(2 * max(terms.values()), "rate", "the L2 distance between the minimisers", terms)


@formula("small-ball-semi-excess")
def small_ball_semi_excess(
    omega: Amount, N: Count, iota: BelowHalf, tau: Positive, Q: UpToOne
) -> Bound:
    """The semi-excess risk under a sub-Weibull squared loss (Corollary 1).

        (2 + tau² Q / 4) max(omega², N^(iota - 1/2))

    `Q` is the small-ball probability at 2 `tau`, and N is mn. This iota is twice the theorems'.

    >>> round(small_ball_semi_excess(omega=0.5, N=10000, iota=0.2, tau=0.5, Q=0.3).value, 3)
    0.505
    """
    terms = {"radius": omega**2, "sample": N ** (iota - 0.5)}
    return Bound((2 + tau**2 * Q / 4) * max(terms.values()), "rate", "the semi-excess risk", terms)


@formula("small-ball-excess")
def small_ball_excess(
    omega_mn: Amount, omega_m: Amount, m: Count, n: Count, iota: BelowHalf, eta: Inside
) -> Bound:
    """The excess risk under a sub-Weibull squared loss (Corollary 2).

        2/(1 - eta) max(omega_mn², (mn)^(iota - 1/2)) + 2 max(omega_m², m^(iota - 1/2))

    >>> round(small_ball_excess(0.05, 0.8, m=100, n=100, iota=0.2, eta=0.002).value, 3)
    1.406
    """
    rows = 2 / (1 - eta) * max(omega_mn**2, (m * n) ** (iota - 0.5))
    return _sum(
        "rate", "the excess risk", rows=rows, clients=2 * max(omega_m**2, m ** (iota - 0.5))
    )


@formula("subexponential-gap")
def subexponential_gap(
    rad: Amount, L: Positive, psi: Amount, m: Count, n: Count, delta: UpToHalf = 0.05
) -> Bound:
    """Uniform bound for an `L`-Lipschitz loss on sub-exponential rows (Theorem 6).

        2 rad + 16e L psi sqrt(2 ln(1/delta) / (mn))

    `rad` is the expected Rademacher complexity, and `psi` the largest sub-exponential norm of a
    row's length.

    >>> round(subexponential_gap(rad=0.02, L=1, psi=1.5, m=100, n=100).value, 3)
    1.637
    """
    require(m * n >= log(1 / delta), "n", n, "make mn at least ln(1/delta)")
    tail = 16 * e * L * psi * sqrt(2 * log(1 / delta) / (m * n))
    return _sum("number", _UNIFORM, complexity=2 * rad, confidence=tail)


@formula("subexponential-linear-gap")
def subexponential_linear_gap(
    L: Positive, psi_x: Amount, psi_y: Amount, m: Count, n: Count, delta: UpToHalf = 0.05
) -> Bound:
    """Theorem 6 for linear models of norm at most `L` (Example 1).

        4 / sqrt(mn) (L psi_x + psi_y) (1 + 6e sqrt(ln(1/delta)))

    >>> round(subexponential_linear_gap(L=2, psi_x=1, psi_y=0.5, m=40, n=20).value, 2)
    10.33
    """
    require(m * n >= log(1 / delta), "n", n, "make mn at least ln(1/delta)")
    size = 4 * (L * psi_x + psi_y) / sqrt(m * n)
    return _sum("number", _UNIFORM, complexity=size, confidence=size * 6 * e * sqrt(log(1 / delta)))


@formula("subexponential-participation")
def subexponential_participation_gap(
    L: Positive, psi_x: Amount, psi_y: Amount, m: Count, delta: UpToHalf = 0.05
) -> Bound:
    """Uniform bound on the participation gap of those linear models (Theorem 7).

        8 / √m (L psi_x + psi_y) (1 + 3e sqrt(ln(1/delta)))

    >>> round(subexponential_participation_gap(L=2, psi_x=1, psi_y=0.5, m=40).value, 1)
    47.8
    """
    require(m >= log(1 / delta), "m", m, "be at least ln(1/delta)")
    size = 8 * (L * psi_x + psi_y) / sqrt(m)
    what = "every model's participation gap, with probability 1 - delta"
    return _sum("number", what, complexity=size, confidence=size * 3 * e * sqrt(log(1 / delta)))
