"""Bounds on a risk itself, for losses in [0, 1]. They come from neither paper."""

from collections.abc import Sequence
from math import ceil, log, sqrt
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy import special

from clients.protocol.arrays import Array
from clients.protocol.ranges import Amount, Inside, Positive, Share
from fedgen_flwr.bounds.base import Bound, Count, formula, require

FEWEST_SAMPLES = 8
"""Maurer's constant 2√N holds from this many samples on."""

_RISK = "the risk, with probability 1 - delta"


def invert_kl(p: ArrayLike, c: ArrayLike, halvings: int = 52) -> Array:
    """Return sup{u ≥ p: kl(p‖u) ≤ c} elementwise, erring upwards. No argument is checked."""
    mean, budget = np.broadcast_arrays(np.clip(p, 0, 1), np.asarray(c, float))
    low, high = mean, np.where(budget > 0, 1.0, mean)
    for _ in range(halvings):
        middle = (low + high) / 2
        inside = special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle) <= budget
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    return high


def binomial_limit(errors: ArrayLike, samples: ArrayLike, delta: ArrayLike) -> Array:
    """Return the Clopper-Pearson upper limit elementwise. No argument is checked."""
    wrong = np.asarray(errors, float)
    right = np.asarray(samples, float) - wrong
    limit = special.betainccinv(wrong + 1, np.maximum(right, 1), np.asarray(delta, float))
    return np.where(right > 0, limit, 1.0)


@formula("kl-inverse")
def kl_inverse(p: Share, c: Amount) -> Bound:
    """The largest mean within KL divergence `c` of the Bernoulli mean `p`.

        sup{u in [p, 1]: p ln(p/u) + (1 - p) ln((1 - p)/(1 - u)) ≤ c}

    >>> round(kl_inverse(p=0.1, c=0.05).value, 3)
    0.22
    """
    return Bound(
        float(invert_kl(p, c)), "number", "a Bernoulli mean", {"empirical": p, "budget": c}
    )


@formula("pac-bayes-kl")
def pac_bayes_kl(
    emp: Share,
    kl: float,
    N: Annotated[int, Field(ge=FEWEST_SAMPLES)],
    delta: Inside = 0.05,
    J: Count = 1,
) -> Bound:
    """The Seeger-Maurer bound for `N` independent rows and `J` priors fixed beforehand.

        kl_inverse(emp, max(0, kl + ln(2J√N / delta)) / N)

    `emp` is the empirical risk, and `kl` the posterior's divergence from the prior, or the log
    density ratio at the model drawn. If client k has m_k rows and the weight p_k in the risk,
    take N = floor(min m_k / p_k).

    >>> round(pac_bayes_kl(emp=0.02, kl=30, N=1000).value, 4)
    0.0836
    """
    confidence = log(2 * J * sqrt(N) / delta)
    value = float(invert_kl(emp, max(0, kl + confidence) / N))
    return Bound(value, "number", _RISK, {"empirical": emp, "kl": kl, "confidence": confidence})


@formula("pac-bayes-linear")
def linear_gibbs_risk(
    margins: Annotated[
        Sequence[Annotated[float, Field(ge=-1, le=1)]], Field(min_length=FEWEST_SAMPLES)
    ],
    mu: Positive,
    eta: Amount = 0,
    cos: Annotated[float, Field(ge=-1, le=1)] = 0,
    delta: Inside = 0.05,
    J: Count = 1,
) -> Bound:
    """Langford and Shawe-Taylor's bound for the randomised classifier N(mu v, I).

        pac_bayes_kl(mean Φ(-mu margins), (mu² + eta² - 2 mu eta cos) / 2, N, delta, J)

    `margins` are y<v, x>/|x| for the unit vector v. The prior is N(eta v₀, I), and `cos` is
    <v, v₀>. The risk of v itself is at most twice this, which is the term 'deterministic'.

    >>> margins = [0.31, 0.22, 0.18, 0.4, -0.02, 0.27, 0.35, 0.12, 0.29, 0]
    >>> round(linear_gibbs_risk(margins, mu=3).value, 3)
    0.872
    """
    empirical = float(special.ndtr(-mu * np.array(margins)).mean())
    bound = pac_bayes_kl(
        empirical, (mu**2 + eta**2 - 2 * mu * eta * cos) / 2, len(margins), delta, J
    )
    what = "the randomised classifier's risk, with probability 1 - delta"
    return Bound(
        bound.value, "number", what, {**bound.terms, "deterministic": min(1, 2 * bound.value)}
    )


@formula("holdout")
def holdout_binomial(errors: Annotated[int, Field(ge=0)], N: Count, delta: Inside = 0.05) -> Bound:
    """The exact bound from `errors` on `N` held-out rows that all weigh the same.

        the 1 - delta quantile of Beta(errors + 1, N - errors)

    If the rows come from clients that differ, keep delta at most 1/4.

    >>> round(holdout_binomial(errors=12, N=2000).value, 4)
    0.0097
    """
    require(errors <= N, "errors", errors, f"be at most N={N}")
    return Bound(
        float(binomial_limit(errors, N, delta)), "number", _RISK, {"empirical": errors / N}
    )


@formula("holdout-kl")
def holdout_kl(emp: Share, N: Count, delta: Inside = 0.05) -> Bound:
    """The Chernoff bound from the mean loss `emp` on `N` held-out rows, or unseen clients.

        kl_inverse(emp, ln(1/delta) / N)

    >>> round(holdout_kl(emp=0.006, N=2000).value, 4)
    0.0113
    """
    value = float(invert_kl(emp, log(1 / delta) / N))
    return Bound(value, "number", _RISK, {"empirical": emp, "confidence": log(1 / delta)})


@formula("clients-bernstein")
def clients_bernstein(
    risks: Annotated[Sequence[Share], Field(min_length=2)], delta: Inside = 0.05
) -> Bound:
    """Maurer and Pontil's bound on a new client's expected risk, from M unseen clients' `risks`.

        min(1, mean + sqrt(2 variance ln(2/delta) / M) + 7 ln(2/delta) / (3(M - 1)))

    >>> round(clients_bernstein([0, 0.02, 0.05, 0.1, 0.03] * 6).value, 3)
    0.354
    """
    count, confidence = len(risks), log(2 / delta)
    terms = {
        "empirical": float(np.mean(risks)),
        "variance": sqrt(2 * np.var(risks, ddof=1) * confidence / count),
        "range": 7 * confidence / (3 * (count - 1)),
    }
    what = "a new client's expected risk, with probability 1 - delta"
    return Bound(min(1, sum(terms.values())), "number", what, terms)


@formula("quantile-rank")
def quantile_rank(
    M: Annotated[int, Field(ge=1, le=10**7)], p: Inside = 0.9, delta: Inside = 0.05
) -> Bound:
    """Which of `M` unseen clients' sorted risks bounds a share `p` of all new clients.

        the smallest j with BinomialCDF(j - 1; M, p) ≥ 1 - delta

    M + 1 means that none does. The term 'clients needed' is the least M for which one does.

    >>> quantile_rank(M=100, p=0.9).value
    96.0
    """
    rank = 1 + int(np.argmax(special.bdtr(np.arange(M + 1), M, p) >= 1 - delta))
    what = "the rank that bounds the p-quantile of clients, with probability 1 - delta"
    return Bound(float(rank), "number", what, {"clients needed": ceil(log(delta) / log(p))})
