"""Reference figures, on the real data sets in FEDGEN_DATA_DIR."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, SGDClassifier

from experiments.benchmarks.tables import pooled_risk
from tests.fedgen_flwr.algorithms.test_methods import dealt
from tests.fedgen_flwr.metrics import test_metrics
from tests.support import run

pytestmark = pytest.mark.slow


@pytest.fixture
def mnist(real_data):
    return lambda *recipe, **keys: run(*recipe, dataset="mnist", data_dir=real_data, **keys)


def test_the_defaults_reach_a_risk_near_one_percent(mnist):
    results = mnist(R=[1, 50], trials=10)
    np.testing.assert_allclose(results.means()["population_risk"], 0.0102, atol=0.002)
    assert results.summary["notes"] == []


def test_the_certificates_are_tight(mnist):
    values = mnist(gamma=0.001, trials=20).certificates.groupby("name")["value"].mean()
    assert values["pac-bayes-linear"] <= 0.12
    assert values["holdout"] <= 0.015


@pytest.mark.parametrize(
    ("keys", "empirical", "population", "change", "within"),
    [
        ({"gamma": 0.05, "R": [1, 15]}, [0.025, 0.025], [0.368, 0.368], 0, 0.015),
        ({"gamma": 0.01, "lr": 1, "R": [1, 100]}, [0.009, 0.0054], [0.098, 0.099], 0.004, 0.015),
        (
            {"gamma": 0.002, "lr": 0.1, "R": [1, 10], "classes": "4 vs 9"},
            [0.026, 0.032],
            [0.043, 0.048],
            -0.0013,
            0.006,
        ),
    ],
)
def test_real_averaging_matches_an_independent_implementation(
    mnist, keys, empirical, population, change, within
):
    results = mnist(**keys, weight_decay=0, trials=30, evaluate_every=0, certificates=False)
    np.testing.assert_allclose(results.means()["empirical_risk"], empirical, atol=0.004)
    np.testing.assert_allclose(results.means()["population_risk"], population, atol=within)
    assert results.differences("R", "generalization_error")["mean"].item() == pytest.approx(
        change, abs=0.002
    )
    assert any("degenerate" in note for note in results.summary["notes"]) == (keys["gamma"] == 0.05)


def test_the_relay_matches_the_public_code(mnist):
    means = mnist(
        "sczw24-fig2-relay", K=10, R=[1, 5, 15], contraction=False, evaluate_every=0
    ).means()
    np.testing.assert_allclose(means["empirical_risk"], [0.117, 0.076, 0.085], atol=0.03)
    np.testing.assert_allclose(means["population_risk"], [0.427, 0.401, 0.400], atol=0.03)


def test_scikit_learn_trains_coef_init_in_place():
    """This is why the clients of the public code act as a relay."""
    shared = np.zeros((1, 2))
    fitted = SGDClassifier(max_iter=1, tol=None).fit([[1.0, 0], [0, 1]], [0, 1], coef_init=shared)
    assert shared.any()
    assert np.shares_memory(fitted.coef_, shared)


def test_the_four_hospitals_get_an_answer(real_data):
    results = run(
        dataset=real_data / "heart-disease/train.csv", label_column="disease", client_column="site",
        drop_columns="num", R=[2, 10], trials=20,
    )  # fmt: skip
    assert results.means()["population_risk"].max() < 0.23
    assert results.headline()["clients"][3]["commonest_class"] == pytest.approx(8 / 123)


def test_a_column_that_gives_the_diagnosis_away_is_warned_of(real_data):
    results = run(
        dataset=real_data / "heart-disease",
        label_column="disease",
        client_column="site",
        features=0,
    )
    assert [note.split("'")[1] for note in results.summary["notes"] if "Warning" in note] == ["num"]


def test_real_writers_have_a_positive_participation_gap(real_data):
    results = run(
        dataset="mnist-writers",
        data_dir=real_data,
        K=10,
        unseen=40,
        R=2,
        features=1000,
        epochs=10,
        lr=0.1,
        trials=10,
        baselines=False,
        intervals="pool",
    )
    assert results.sweep.estimate("participation_gap").sign == 1


@pytest.mark.parametrize(
    ("table", "label"), [("bank", "y"), ("credit", "default"), ("winequality-white", "quality")]
)
def test_the_defaults_match_pooled_logistic_regression_on_real_tables(real_data, table, label):
    results = run(dataset=real_data / f"tables/{table}.csv", label_column=label, trials=5)
    assert results.runs["population_risk"].mean() < pooled_risk(results) + 0.02


def test_exact_logistic_regression_and_its_metrics_equal_scikit_learns_at_the_hospitals(real_data):
    path = real_data / "heart-disease/train.csv"
    results = run(
        dataset=path, label_column="disease", client_column="site", drop_columns="num",
        categorical_columns="cp,restecg", model="logistic", unseen_clients="hungary",
        metrics=test_metrics.ALL,
    )  # fmt: skip
    card, _, x, y, _ = dealt(results)
    rows = test_metrics.groups_of_rows(results, table := pd.read_csv(path))["empirical"]
    fit = LogisticRegression(C=1 / card.training.weight_decay, solver="newton-cg", tol=1e-12)
    fit.fit(x[rows.index], y[rows.index], rows["weight"] / rows["weight"].sum())
    np.testing.assert_allclose(
        results.model().parameters, [*fit.coef_[0], *fit.intercept_], atol=1e-5
    )
    test_metrics.assert_metrics_equal_scikit_learns(results, table, "disease", 1)


def test_a_planned_hold_out_certifies_three_percent_from_a_thousand_rows(mnist):
    results = mnist(gamma=0.001, held_out="plan", trials=100, evaluate_every=0)
    assert results.certificates.query("name == 'holdout'")["value"].mean() <= 0.03
