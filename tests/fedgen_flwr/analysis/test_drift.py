import numpy as np
import pandas as pd
import pytest

from fedgen_flwr import InputError
from tests.fedgen_flwr.certificates.test_certificates import allowed
from tests.support import run

SYNTHETIC = {"dataset": "synthetic-regression", "model": "linear", "time_column": "time"}
KEYS = {"client_column": "site", "time_column": "day", "features": 0, "baselines": False}


def visits(turn, sizes, seed=0):
    """Shuffled rows whose boundary between the classes turns by `turn` radians over the days."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    day, (a, b) = rng.integers(700, size=rows), rng.normal(size=(2, rows))
    site = np.repeat(np.arange(len(sizes)), sizes)
    score = a * np.cos(turn * day / 700) + b * np.sin(turn * day / 700)
    label = score + rng.normal(size=rows) * (0.1 + site % 3 / 2) > 0
    dates = (pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")).strftime("%Y-%m-%d")
    return pd.DataFrame({"site": site, "day": dates, "a": a, "b": b, "label": label})


@pytest.mark.slow
def test_a_drifting_regression_is_flagged_and_a_steady_one_rarely():
    results = run(**SYNTHETIC, drift=[0.0, 1.0], trials=200, R=5)
    flagged = (results.runs["drift_p"] < 0.05).groupby(results.runs["drift"]).mean()
    assert flagged[0] <= allowed(200)
    assert flagged[1] > 0.9


@pytest.mark.slow
def test_steady_unequal_clients_are_rarely_flagged():
    results = run(
        dataset=visits(0, [60, 200, 90] * 500), K=3, R=5, trials=200, nodes=1, metrics="", **KEYS
    )
    assert 0 < (results.runs["drift_p"] < 0.05).mean() <= allowed(200)


def test_a_drifting_table_is_flagged_pictured_and_not_certified():
    results = run(dataset=visits(2, [500, 400, 300]), report=True, **KEYS)
    assert "The data drift" in results.headline()["finding"]
    assert "follow time" in results.headline()["guarantee"][0]
    assert results.certificates.empty
    assert (results.path / "figures/drift.pdf").exists()
    assert [column.name for column in results.model().card.schema.columns] == ["a", "b"]


def test_shards_follow_time_and_the_latest_rows_are_held_out():
    # The label is the time, and the only input says nothing. So the model is the mean so far.
    when = np.random.default_rng(0).permutation(1000)
    table = pd.DataFrame({"t": when, "x": 0.0, "y": when / 1000})
    results = run(dataset=table, model="linear", time_column="t", K=1, R=4)
    means = np.array([0.1, 0.2, 0.3])
    np.testing.assert_allclose(
        results.rounds["next_risk"][:3], (means + 0.1) ** 2 + 0.2**2 / 12, rtol=0.08
    )
    np.testing.assert_allclose(results.rounds["latest_risk"][:3], (0.9 - means) ** 2, rtol=0.05)


def test_a_row_without_a_time_is_refused_by_its_place():
    table = visits(0, [50, 50])
    table.loc[7, "day"] = None
    with pytest.raises(InputError, match="row 8: time-column='day' needs a number or a date"):
        run(dataset=table, **KEYS)
