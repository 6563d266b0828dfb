import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedgen_flwr.analysis import rates
from fedgen_flwr.analysis.advice import choose, fewest_rounds
from fedgen_flwr.analysis.intervals import estimate
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.report.advice import advise_growth

ROUNDS = [1, 2, 3, 4, 5, 10, 15]


def simulate(rng, means, trials=100):
    """Risks with a large effect of the trial, and paired differences whose standard error is 1."""
    return (
        means
        + 50 * rng.normal(size=(trials, 1))
        + np.sqrt(trials / 2) * rng.normal(size=(trials, len(means)))
    )


def sweep_of(risks, key="R", values=ROUNDS, corrected=False, figure="population_risk"):
    runs = (
        pd.DataFrame(risks, columns=values[: risks.shape[1]])
        .rename_axis(index="trial", columns=key)
        .stack()
        .rename(figure)
        .reset_index()
    )
    runs = runs.assign(
        rounds=runs[key], bytes_sent=1e6 * runs[key], train_rows=80, held_out_rows=20
    )
    return Sweep(runs, (key,), corrected)


def test_intervals_and_paired_differences_equal_scipys():
    risks = simulate(np.random.default_rng(0), np.array([3.0, 0.0]), 12)
    found = estimate(risks[:, 0])
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(risks[:, 0], 0).confidence_interval()
    )
    row = sweep_of(risks).differences("R").iloc[0]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_rel(risks[:, 1], risks[:, 0]).confidence_interval()
    )


def test_intervals_cover_and_one_trial_has_none():
    rng = np.random.default_rng(1)
    covered = [estimate(rng.binomial(200, 0.1, 10) / 200 - 0.1).sign == 0 for _ in range(3000)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.012)
    assert str(estimate(np.array([0.25]))) == "0.250"


def test_corrected_intervals_stop_narrowing():
    risks = np.random.default_rng(2).normal(size=(4000, 2))
    found = sweep_of(risks, corrected=True).differences("R").iloc[0]
    assert found["high"] - found["mean"] == pytest.approx(
        1.96 * np.sqrt(2) * np.sqrt(1 / 4000 + 20 / 80), rel=0.03
    )
    assert choose(risks + np.array([0.3, 0]), 0.0)[:2] == (1, True)
    assert choose(risks + np.array([0.3, 0]), 0.0, overlap=0.25) == (1, False, None)


@pytest.mark.parametrize("trials", [10, 100])
@pytest.mark.parametrize(
    ("means", "tolerance"),
    [
        ([0] * 7, 0),
        ([19.99, 0, 0, 0, 0, 0, 0], 20),  # the answer is only just good enough
        ([20.01] * 6 + [0], 20),  # every wrong answer is only just too bad
        ([21, 20.5, 20.01, 19.99, 0, 0, 0], 20),
        ([20.01, 19.99, 0, 0, 0, 0, 0], 20),
        ([3, 2, 1, 0, 1, 2, 3], 0),
    ],
)
@pytest.mark.slow
def test_advice_is_wrong_in_at_most_5_percent_even_at_the_boundary(
    means, tolerance, trials, monkeypatch
):
    monkeypatch.setattr("fedgen_flwr.analysis.advice._MOST_TRIALS", 0)
    rng, means = np.random.default_rng(3), np.array(means, float)
    right = np.argmax(means <= means.min() + tolerance)
    verdicts = [choose(simulate(rng, means, trials), tolerance) for _ in range(2000)]
    assert (
        np.mean([decided and choice != right for choice, decided, _ in verdicts])
        <= stats.binom.ppf(0.99, 2000, 0.05) / 2000
    )


@pytest.mark.parametrize("best", [0, 3, 6])
def test_advice_decides_when_differences_exceed_four_standard_errors(best):
    rng, right = np.random.default_rng(4), []
    for _ in range(600):
        means = rng.uniform(4, 5, 7) * (np.arange(7) != best)
        right.append(choose(simulate(rng, means), 0.0)[:2] == (best, True))
    assert np.mean(right) >= 0.8


def test_undecided_advice_names_about_the_trials_that_would_decide():
    noise = np.random.default_rng(5).normal(size=25)
    difference = 0.1 + (noise - noise.mean()) / noise.std(ddof=1)
    _, decided, needed = choose(np.column_stack([difference, np.zeros(25)]), 0.0)
    assert not decided
    assert needed == pytest.approx(((1.96 + 0.84) / 0.1) ** 2, rel=0.12)


def test_prices_move_the_advice_and_it_names_the_traffic_saved():
    risks = np.array([0.3, 0.2, 0.1, 0.099]) + 1e-4 * np.random.default_rng(6).normal(size=(20, 4))
    (free,) = fewest_rounds(sweep_of(risks))
    assert (free.choice, free.decided, free.megabytes_saved) == ({"R": 3}, True, 1)
    for price in ("price_per_round", "price_per_megabyte"):
        assert fewest_rounds(sweep_of(risks), **{price: 0.2})[0].choice == {"R": 1}


def test_slope_intervals_cover_and_extrapolation_is_marked():
    rng, sizes = np.random.default_rng(7), [5, 10, 20, 40]

    def study():
        values = rng.chisquare(10, (40, 1)) * rng.chisquare(10, (40, 4)) / 100 / sizes
        return sweep_of(values, "K", sizes, figure="excess_risk")

    slopes = [rates.fit(study(), "K", "excess_risk").slope for _ in range(300)]
    assert np.mean([slope.low < -1 < slope.high for slope in slopes]) == pytest.approx(
        0.95, abs=0.035
    )
    assert "extrapolated from" in advise_growth(study(), gap=0.001)[1]
    assert "within the K=5 to 40" in advise_growth(study(), gap=0.1)[1]
    size = rates.fit(study(), "K", "excess_risk").log_size_for(0.001)
    assert size.low < np.log(1000) < size.high
