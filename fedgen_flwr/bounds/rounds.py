"""The PAC-Bayes and rate-distortion bounds of Sefidgaran et al. (SCZW24), sections 3, B and D.

K clients hold n rows each, cut into R shards. `sigma` is the loss's subgaussian constant, which
is 1/2 for the 0-1 loss, and `delta` the probability with which a bound may fail.
"""

from collections.abc import Sequence
from math import log, log1p, sqrt
from typing import Annotated

from clients.protocol.ranges import Amount, Inside, Positive
from fedgen_flwr.bounds.base import Bound, Count, Filled, formula, require

_GAP = "the generalization error, with probability 1 - delta"
_MEAN_GAP = "the expected generalization error"


def _shard_bound(kl_mean: float, shard: float, delta: float, sigma: float) -> Bound:
    confidence = log(sqrt(2 * shard) / delta)
    value = sqrt(4 * sigma**2 * max(0, kl_mean + confidence) / (2 * shard - 1))
    return Bound(value, "number", _GAP, {"kl": kl_mean, "confidence": confidence, "shard": shard})


@formula("pac-bayes-rounds")
def pac_bayes_rounds(
    kl_mean: float, n: Count, R: Count, delta: Inside = 0.05, sigma: Positive = 0.5
) -> Bound:
    """PAC-Bayes bound for R rounds on disjoint shards (Theorem 3.1).

        sqrt(4 sigma² max(0, kl_mean + ln(sqrt(2n/R) / delta)) / (2n/R - 1))

    For part (i), `kl_mean` is the mean over clients and rounds of the expected KL divergence of
    a local model's law from its prior, and the bound is on the gap averaged over the training's
    randomness. For part (ii) it is the mean log density ratio at the models drawn, which can be
    negative. The max is ours, and acts only where the bound fails anyway.

    >>> round(pac_bayes_rounds(kl_mean=0, n=100, R=10).value, 3)
    0.486
    """
    require(n >= R, "R", R, f"be at most n={n}")
    return _shard_bound(kl_mean, n / R, delta, sigma)


@formula("pac-bayes-lossy")
def pac_bayes_lossy(
    kl_mean: Amount, n: Count, R: Count, delta: Inside = 0.05, C: Positive = 1, eps: Amount = 0
) -> Bound:
    """PAC-Bayes bound through surrogates of the local models (Theorem 3.2, Proposition D.3).

        pac_bayes_rounds(kl_mean, n, R, delta, C / 2) + eps

    The loss lies in [0, `C`]. `eps` must meet the paper's criterion (5) for every possible data
    set; one measured on a single data set does not. The proof has it under the root; this form
    follows by the triangle inequality.

    >>> round(pac_bayes_lossy(kl_mean=2, n=200, R=4, C=2, eps=0.03).value, 3)
    0.573
    """
    lossless = pac_bayes_rounds(kl_mean, n, R, delta, C / 2)
    return Bound(lossless.value + eps, "number", _GAP, {**lossless.terms, "distortion": eps})


@formula("pac-bayes-partial")
def pac_bayes_partial(
    kl_mean: Amount,
    n: Count,
    K: Count,
    R: Count,
    M: Count,
    delta: Inside = 0.05,
    sigma: Positive = 0.5,
) -> Bound:
    """Theorem 3.1(i) when M of the K clients train in each round (Appendix F, without proof).

        sqrt(4 sigma² (kl_mean + ln(sqrt(2h) / delta)) / (2h - 1)),  h = nK / (MR)

    >>> round(pac_bayes_partial(kl_mean=1, n=100, K=20, R=10, M=4).value, 3)
    0.252
    """
    require(M <= K, "M", M, f"be at most K={K}")
    require(K <= M * R <= n * K, "R", R, "give each client from 1 to n rounds")
    return _shard_bound(kl_mean, n * K / (M * R), delta, sigma)


@formula("pac-bayes-unequal")
def pac_bayes_unequal(
    kl: Annotated[Sequence[Amount], Filled],
    sizes: Sequence[Count],
    R: Count,
    delta: Inside = 0.05,
    sigma: Positive = 0.5,
) -> Bound:
    """Theorem 3.1(i) for clients of unequal sizes, weighted by size (Appendix F, without proof).

        sqrt(4 sigma² / λ Σ n_k/N (kl_k - ln(delta sqrt(1 - λR / (2 n_k))))),  λ = 2 min(n_k)/R - 1

    The paper's inner root is of a negative number for most λ, and it omits 4 sigma². This
    reading gives Theorem 3.1 at equal sizes, and fixes λ, which must not depend on the data.

    >>> round(pac_bayes_unequal(kl=[1, 2, 0.5], sizes=[100, 200, 500], R=5).value, 3)
    0.333
    """
    require(len(sizes) == len(kl), "sizes", sizes, "have as many entries as kl")
    require(min(sizes) >= R, "R", R, "be at most the smallest size")
    scale, total = 2 * min(sizes) / R - 1, sum(sizes)
    divergence = sum(n * value for n, value in zip(sizes, kl, strict=True)) / total
    confidence = -sum(n * log(delta * sqrt(1 - scale * R / (2 * n))) for n in sizes) / total
    value = sqrt(4 * sigma**2 * (divergence + confidence) / scale)
    return Bound(
        value, "number", _GAP, {"kl": divergence, "confidence": confidence, "lambda": scale}
    )


@formula("gaussian-kl")
def gaussian_kl(dist: Amount, s: Positive) -> Bound:
    """KL divergence of two Gaussians of deviation `s` whose means are `dist` apart.

        dist² / (2 s²)

    >>> round(gaussian_kl(dist=0.6, s=0.25).value, 2)
    2.88
    """
    return Bound(dist**2 / (2 * s**2), "number", "the KL divergence, exactly", {"dist/s": dist / s})


@formula("gaussian-log-ratio")
def gaussian_log_ratio(
    update: Annotated[Sequence[float], Filled], xi: Sequence[float], s: Positive
) -> Bound:
    """Log density ratio of N(update, s² I) to N(0, s² I) at the point update + s xi.

        |update|² / (2 s²) + <update, xi> / s

    >>> round(gaussian_log_ratio(update=[0.3, -0.4, 0], xi=[-1, 1.5, 2], s=0.5).value, 2)
    -1.3
    """
    require(len(xi) == len(update), "xi", xi, "have as many entries as update")
    kl = sum(u * u for u in update) / (2 * s**2)
    noise = sum(u * x for u, x in zip(update, xi, strict=True)) / s
    return Bound(kl + noise, "number", "the log density ratio, exactly", {"kl": kl, "noise": noise})


@formula("rate-distortion")
def rate_distortion(
    rd_sum: Amount, n: Count, K: Count, sigma: Positive = 0.5, eps: Amount = 0
) -> Bound:
    """Rate-distortion bound in expectation (Theorem 3.3, Proposition D.2).

        sqrt(2 sigma² rd_sum / (nK)) + eps

    `rd_sum` adds the rates of all clients and rounds, at distortions that average to `eps`.
    Nothing is claimed of a single run.

    >>> round(rate_distortion(rd_sum=40, n=100, K=10, eps=0.01).value, 3)
    0.151
    """
    rate = sqrt(2 * sigma**2 * rd_sum / (n * K))
    return Bound(rate + eps, "number", _MEAN_GAP, {"rate": rate, "distortion": eps})


@formula("gaussian-rate")
def gaussian_rate(V: Amount, d: Count, s: Positive) -> Bound:
    """The most that a noisy update can tell of its shard.

        d/2 ln(1 + V / (d s²))

    `V` bounds the update's expected squared norm (the square of `clip` does), `d` is the number
    of parameters, and `s` the noise's deviation.

    >>> round(gaussian_rate(V=2, d=10, s=0.1).value, 2)
    15.22
    """
    ratio = V / (d * s**2)
    return Bound(
        d / 2 * log1p(ratio), "number", "one client's rate in one round", {"signal/noise": ratio}
    )


@formula("mutual-information")
def mutual_information(
    mi: Annotated[Sequence[Annotated[Sequence[Amount], Filled]], Filled],
    sizes: Sequence[Sequence[Count]],
    sigma: Positive = 0.5,
) -> Bound:
    """Mutual-information bound for shards that may overlap (Theorem B.1).

        sqrt(2 sigma² / (KR) Σ mi[k][r] / sizes[k][r])

    `mi[k][r]` is the information between client k's shard r and the models from round r on.

    >>> round(mutual_information([[0.5, 1, 2], [0, 0.3, 4]], [[10, 20, 40], [5, 5, 50]]).value, 3)
    0.155
    """
    alike = len(sizes) == len(mi) and all(len(row) == len(mi[0]) for row in (*mi, *sizes))
    require(alike, "sizes", sizes, "be a table of the same shape as mi")
    ratios = [i / m for pair in zip(mi, sizes, strict=True) for i, m in zip(*pair, strict=True)]
    mean = sum(ratios) / len(ratios)
    return Bound(sqrt(2 * sigma**2 * mean), "number", _MEAN_GAP, {"information per row": mean})


@formula("rate-distortion-tail")
def rate_distortion_tail(
    rd_sum: Amount,
    n: Count,
    K: Count,
    R: Count,
    delta: Inside = 0.05,
    sigma: Positive = 0.5,
    eps: Amount = 0,
) -> Bound:
    """Rate-distortion bound with high probability (Theorem D.1, Proposition D.4).

        sqrt(2 sigma² (rd_sum + KR ln(1/delta)) / (nK)) + eps

    `rd_sum` is a supremum over laws near the true one, which no run can measure. The paper's
    statement lacks the factor KR that step (94) of its proof yields.

    >>> round(rate_distortion_tail(rd_sum=40, n=100, K=10, R=5, eps=0.01).value, 3)
    0.318
    """
    require(n >= R, "R", R, f"be at most n={n}")
    confidence = K * R * log(1 / delta)
    value = sqrt(2 * sigma**2 * (rd_sum + confidence) / (n * K)) + eps
    return Bound(
        value, "number", _GAP, {"rate": rd_sum, "confidence": confidence, "distortion": eps}
    )
