"""Theorem 4.1 of Sefidgaran et al. (SCZW24), on the federated SVM. None of it is a guarantee.

`q` is the factor by which a round's training contracts the distance between two models, `theta`
the margin, and `B` the largest norm of an input. Round r enters through t_r = q^(R - r).
"""

from math import ceil, exp, log, pi, sqrt

from clients.protocol.ranges import Amount, Inside, Positive
from fedgen_flwr.bounds.base import Bound, Count, Rounds, formula

_MARGIN_GAP = "the expected population risk less the empirical margin loss, up to a constant"


def _round_term(t: float, reach: float) -> float:
    return t * t * log(max(reach / t, 2)) if t * t else 0.0


def _from_terms(total: float, n: int, K: int, theta: float, B: float) -> Bound:
    factor = B**2 * log(n * K * sqrt(K)) / (n * K**2 * theta**2)
    return Bound(sqrt(factor * total), "rate", _MARGIN_GAP, {"factor": factor, "rounds": total})


@formula("svm-round-term")
def svm_round_term(t: Amount, K: Count, theta: Positive = 0.2, B: Positive = 1) -> Bound:
    """One round's term in Theorem 4.1.

        t² ln max(K theta / (B t), 2)

    The paper takes its infimum over t ≥ t_r. It rises strictly, so that is its value at t_r.

    >>> round(svm_round_term(t=0.49, K=50).value, 3)
    0.724
    """
    reach = K * theta / B
    return Bound(_round_term(t, reach), "rate", "one term of svm-rate", {"K theta / B": reach})


@formula("svm-rate")
def svm_rate(
    n: Count, K: Count, R: Rounds, q: Amount, theta: Positive = 0.2, B: Positive = 1
) -> Bound:
    """The order of the federated SVM's generalization error (Theorem 4.1).

        sqrt(B² ln(nK√K) Σ_r svm_round_term(t_r) / (n K² theta²))

    It rises with R: to a limit for q < 1, and like √R for q = 1.

    >>> round(svm_rate(n=100, K=10, R=10, q=0.7).value, 3)
    0.202
    """
    return _from_terms(sum(_round_term(q**age, K * theta / B) for age in range(R)), n, K, theta, B)


@formula("svm-rate-authors")
def svm_rate_as_plotted(
    n: Count, K: Count, R: Rounds, q: Amount = 0.7, theta: Positive = 0.2, B: Positive = 1
) -> Bound:
    """The variant of Theorem 4.1 that the authors' code plots.

        sqrt(252 B² ln(nK√K) Σ_r min(g(t_r), g(1)) / (n K² theta²))
        g(t) = t² ln max(2K theta/(7Bt), 2)

    >>> round(svm_rate_as_plotted(n=100, K=10, R=10).value, 2)
    2.68
    """
    reach = 2 * K * theta / (7 * B)
    total = sum(_round_term(min(q, 1) ** age, reach) for age in range(R))
    return _from_terms(252 * total, n, K, theta, B)


@formula("svm-rate-explicit")
def svm_rate_explicit(
    n: Count, K: Count, R: Rounds, q: Positive, theta: Positive = 0.2, B: Positive = 1
) -> Bound:
    """Theorem 4.1 with the constants of its proof, equations (58), (60) and (65).

        sqrt(Σ m_r ln(3 + a_r²/25) / (2n)) + mean ε_r,  a_r = K theta / (B t_r)
        m_r = max(1, ceil(252 ln(nK√K) / a_r²))
        ε_r = 8 exp(-m a²/252) + 4 exp(-0.21 m a²/50) + 4m/√π exp(-(m + 1) a²/18)

    We read the -1 under the root of (65) as +1, and drop a factor of the last term. Steps (76)
    and (84) of the proof have gaps, so this is still no certificate.

    >>> round(svm_rate_explicit(n=100, K=10, R=10, q=0.7).value, 2)
    2.51
    """
    rate = distortion = 0.0
    for age in range(R):
        log_a2 = 2 * (log(K * theta / B) - age * log(q))  # a² itself overflows for early rounds
        a2 = exp(min(log_a2, 600))
        m = max(1, ceil(252 * log(n * K * sqrt(K)) / a2))
        rate += m * (log(3 + a2 / 25) + max(log_a2 - 600, 0))
        distortion += 8 * exp(-m * a2 / 252) + 4 * exp(-0.21 * m * a2 / 50)
        distortion += 4 * m / sqrt(pi) * exp(-(m + 1) * a2 / 18)
    terms = {"rate": sqrt(rate / (2 * n)), "distortion": distortion / R}
    return Bound(sum(terms.values()), "rate", _MARGIN_GAP, terms)


@formula("svm-min-clients")
def svm_min_clients(
    q: Inside, alpha: Positive, R: Count, theta: Positive = 0.2, B: Positive = 1
) -> Bound:
    """A number of clients that meets condition C.3 of Theorem 4.1.

        sqrt(max(alpha² (1 + β) / β, 6 alpha B R / theta)),  β = min(1, 1/q² - 1)

    `alpha` is the smoothness constant of condition C.2. With one round the condition is void.

    >>> round(svm_min_clients(q=0.7, alpha=1, R=10).value, 1)
    17.3
    """
    beta = min(1, 1 / q**2 - 1)
    terms = {"smoothness": alpha**2 * (1 + beta) / beta, "margin": 6 * alpha * B * R / theta}
    return Bound(1.0 if R == 1 else sqrt(max(terms.values())), "number", "a sufficient K", terms)
