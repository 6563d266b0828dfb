import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedgen_flwr import InputError, bounds
from fedgen_flwr.bounds.base import FORMULAS
from tests.support import ROOT, command

REFERENCE = json.loads((ROOT / "tests/fixtures/bound-values.json").read_text())
NAMES = {
    "thm31": "pac-bayes-rounds",
    "thm32": "pac-bayes-lossy",
    "thm33": "rate-distortion",
    "thmD1": "rate-distortion-tail",
    "thmB1": "mutual-information",
    "partial": "pac-bayes-partial",
    "unequal": "pac-bayes-unequal",
    "gauss_kl": "gaussian-kl",
    "gauss_rate": "gaussian-rate",
    "gauss_log_ratio": "gaussian-log-ratio",
    "thm41_L": "svm-round-term",
    "thm41_rate": "svm-rate",
    "thm41_authors": "svm-rate-authors",
    "thm41_explicit": "svm-rate-explicit",
    "c3_min_clients": "svm-min-clients",
    "hll_thm1_rate": "excess-rate",
    "hll_fast_rate": "fast-rate",
    "hll_lemma12": "two-level-rademacher",
    "hll_thm4": "small-ball-distance",
    "hll_cor1": "small-ball-semi-excess",
    "hll_cor2": "small-ball-excess",
    "hll_thm6": "subexponential-gap",
    "hll_ex1": "subexponential-linear-gap",
    "hll_thm7": "subexponential-participation",
    "kl_inv": "kl-inverse",
    "holdout_kl": "holdout-kl",
    "pac_bayes_kl": "pac-bayes-kl",
    "linear_gibbs": "pac-bayes-linear",
    "holdout_binomial": "holdout",
    "clients_bernstein": "clients-bernstein",
    "quantile_rank": "quantile-rank",
    "rows_needed": "rows-needed",
    "clients_needed": "clients-needed",
}
each_case = pytest.mark.parametrize("case", REFERENCE, ids=[case["formula"] for case in REFERENCE])
shares, deltas, counts = st.floats(0, 1), st.floats(1e-6, 0.25), st.integers(8, 10**5)


def typed(value):
    if not isinstance(value, list):
        return str(value)
    return (";" if isinstance(value[0], list) else ",").join(map(typed, value))


@each_case
def test_reference_values_match_in_python_and_on_the_command_line(case):
    name, expected = NAMES[case["formula"]], pytest.approx(case["value"], rel=1e-9)
    assert FORMULAS[name](**case["args"]).value == expected
    pairs = [f"{key}={typed(value)}" for key, value in case["args"].items()]
    assert command("bound", name, *pairs, "--json").json["value"] == expected


def test_every_formula_has_a_reference_value_and_is_public_and_listed():
    assert (
        set(NAMES.values())
        == set(FORMULAS)
        == {row["name"] for row in command("bound", "--json").json}
    )
    assert {function.__name__ for function in FORMULAS.values()} == set(bounds.__all__) - {"Bound"}


@each_case
def test_an_argument_out_of_range_is_named(case):
    for key in case["args"]:
        for bad in [math.nan] + [-2] * (key not in ("kl_mean", "kl")):
            with pytest.raises(InputError, match=f"^{key}="):
                FORMULAS[NAMES[case["formula"]]](**case["args"] | {key: bad})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("holdout errors=5 N=3", "errors=5"),
        ("holdout errors=5", "needs N"),
        ("holdout errors=5 n=30", "Did you mean 'N'"),
        ("holdot", "Did you mean 'holdout'"),
        ("svm-rate n=10 K=2 R=9999 q=9", "overflows"),
    ],
)
def test_the_command_refuses_bad_arguments(words, message):
    outcome = command("bound", *words.split())
    assert outcome.code == 2
    assert message in outcome.err


@given(shares, st.floats(1e-6, 3))
def test_kl_inverse_inverts_and_is_within_pinsker(p, c):
    u = bounds.kl_inverse(p, c).value
    assert p <= u <= p + math.sqrt(c / 2) + 1e-12
    assert u > 1 - 1e-7 or stats.entropy([p, 1 - p], [u, 1 - u]) == pytest.approx(c, rel=1e-5)


@given(shares, counts, deltas)
def test_the_binomial_limit_is_exact_and_no_looser_than_chernoffs(share, N, delta):
    errors = int(share * (N - 1))
    limit = bounds.holdout_binomial(errors, N, delta).value
    assert stats.binom.cdf(errors, N, limit) == pytest.approx(delta, rel=1e-5)
    assert limit <= bounds.holdout_kl(errors / N, N, delta).value + 1e-12


@given(shares, st.floats(0, 500), counts, deltas)
def test_pac_bayes_kl_is_monotone_and_tends_to_the_empirical_risk(emp, kl, N, delta):
    value = bounds.pac_bayes_kl(emp, kl, N, delta).value
    assert bounds.pac_bayes_kl(emp, kl, 2 * N, delta).value <= value
    for worse in [
        (emp, kl + 1, N, delta),
        (emp, kl, N, delta / 2),
        (emp, kl, N, delta, 3),
        ((1 + emp) / 2, kl, N, delta),
    ]:
        assert bounds.pac_bayes_kl(*worse).value >= value
    assert bounds.pac_bayes_kl(emp, kl, 10**14, delta).value == pytest.approx(emp, abs=1e-5)


@given(st.floats(0, 50), st.integers(1, 50), st.integers(2, 50), st.integers(1, 20), deltas)
def test_theorem_3_1_rises_with_R_and_its_variants_reduce_to_it(kl, R, shard, K, delta):
    n = R * shard
    value = bounds.pac_bayes_rounds(kl, n, R, delta).value
    assert bounds.pac_bayes_rounds(kl, n, R + 1, delta).value > value
    assert bounds.pac_bayes_partial(kl, n, K, R, K, delta).value == pytest.approx(value)
    assert bounds.pac_bayes_unequal([kl] * K, [n] * K, R, delta).value == pytest.approx(value)
    assert bounds.pac_bayes_lossy(kl, n, R, delta).value == pytest.approx(value)


@given(st.integers(2, 999), st.integers(2, 99), st.integers(1, 99), st.floats(0.01, 0.9))
def test_the_svm_rate_rises_with_R_to_a_limit_or_like_its_root(n, K, R, q):
    def rate(R, q):
        return bounds.svm_rate(n, K, R, q).value

    assert rate(R, q) <= rate(R + 1, q) <= rate(400, q) == pytest.approx(rate(4000, q))
    assert rate(4 * R, 1) == pytest.approx(2 * rate(R, 1))
    assert bounds.svm_rate(n, K, R, q).kind == "rate"
    assert np.isfinite(bounds.svm_rate_explicit(n, K, 1000, q).value)


@given(st.floats(0, 100), st.integers(1, 10**6), st.floats(0.01, 10))
def test_the_gaussian_rate_is_below_the_kl_and_tends_to_it(V, d, s):
    kl = bounds.gaussian_kl(math.sqrt(V), s).value
    assert bounds.gaussian_rate(V, d, s).value <= kl * (1 + 1e-12) + 1e-300
    assert bounds.gaussian_rate(V, 10**15, s).value == pytest.approx(kl, rel=1e-6)
