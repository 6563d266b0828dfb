"""Default keys on a table must give a model that is worth having, or say that they do not."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from experiments.benchmarks.tables import pooled_risk
from tests.support import HOSPITALS, command, models, on_grid, patients, run, site_grid, small


def rare_class_among_noise():
    rng = np.random.default_rng(0)
    table = patients((1500,)).drop(columns="site")
    score = (table["age"] - 55) / 10 + (table["marker"].fillna(5) - 5) + rng.normal(size=1500) / 2
    noise = {f"q{at}": rng.choice(list("abcde"), 1500) for at in range(12)}
    return table.assign(label=score > 2.4, **noise).drop(columns="ill")


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits", "rare"])
@pytest.mark.slow
def test_the_default_model_is_about_as_good_as_pooled_logistic_regression(name):
    load = getattr(datasets, f"load_{name}", None)
    results = run(dataset=load(as_frame=True).frame if load else rare_class_among_noise(), trials=5)
    assert results.runs["population_risk"].mean() < pooled_risk(results) + 0.02
    assert results.headline()["warnings"] == []


def test_the_linear_classifier_has_an_intercept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    assert run(dataset=(x, x[:, 0] > 1.28), features=0).runs["population_risk"][0] < 0.03


def test_sgd_fits_a_label_in_any_unit_about_as_well_as_the_exact_solver():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    y = 1e6 + 300 * x[:, 0] + 20 * rng.normal(size=1500)
    exact, sgd = run(dataset=(x, y), model="linear", solver="exact,sgd").runs["population_risk"]
    assert sgd < 1.1 * exact < 550


def test_the_step_size_anneals_alike_whatever_R_is():
    # One client whose rows all pull alike, so that the model is the sum of the step sizes.
    keys = {"features": 0, "intercept": False, "weight_decay": 0, "K": 1, "n": 40, "epochs": 1}
    y = np.resize([0, 1], 100)
    data = (2.0 * y - 1).reshape(-1, 1, 1), y
    found = models(run(dataset=data, **keys, lr=1e-3, anneal=0.1, R=[1, 4, 40]))
    np.testing.assert_allclose(found, 40 * 1e-3 * 0.9 / np.log(10), rtol=1e-5)


@pytest.mark.parametrize("model", ["svm", "tests.plugins:smooth_perceptron"])
def test_a_large_offset_loses_no_signal(model):
    table, keys = patients(), {**HOSPITALS, "model": model, "baselines": False}
    moved = table.assign(age=table["age"] + 1.7e9)
    plain, shifted = run(dataset=table, **keys), run(dataset=moved, **keys)
    np.testing.assert_allclose(models(shifted), models(plain), atol=1e-4)
    assert (shifted.estimator().predict(moved) == plain.estimator().predict(table)).all()


def test_a_model_reads_new_dates_and_units_as_it_was_trained_to():
    days = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(400), "D"))
    table = pd.DataFrame({"day": days, "dose": [f"{at % 50} mg" for at in range(400)]})
    estimator = run(dataset=table.assign(label=days.dt.month > 6)[:365], features=0).estimator()
    new = pd.DataFrame({"day": ["15 Feb 2021", "15 Nov 2021"], "dose": ["3 mg", "4"]})
    assert estimator.predict(new).tolist() == [False, True]
    with pytest.raises(ValueError, match="is in 'g', and the model was trained on 'mg'"):
        estimator.predict(new.assign(dose="3 g"))


def test_sites_must_agree_on_a_unit(tmp_path):
    table = patients()
    table["age"] = table["age"].astype(str) + np.where(table["site"] == "west", " months", " y")
    with pytest.raises(ValueError, match="months at west"):
        on_grid(site_grid(table, tmp_path), sites="north,south,west", label_column="ill")


def test_the_constant_guess_is_scored_on_the_rows_and_with_the_weights_of_the_risk():
    rng = np.random.default_rng(0)
    sites = np.repeat(["a", "b", "c"], [300, 60, 60])
    x = rng.normal(size=(420, 1))
    classes = run(dataset=(x, sites == "a", sites), features=0, weights="uniform,size")
    assert classes.runs["guess_risk"].tolist() == pytest.approx([1 / 3, 80 / (216 + 80)])
    numbers = run(dataset=(x, 1e9 + 3.0 * (sites == "a"), sites), model="linear")
    assert numbers.runs["guess_risk"][0] == pytest.approx(np.var([3] * 216 + [0] * 80))


def test_a_model_that_does_not_beat_a_constant_guess_is_warned_of(tmp_path, caplog):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000), "label": rng.random(2000) < 0.1})
    results = run(dataset=table, features=0)
    assert "better than always guessing the commonest class" in caplog.text
    for text in (command("show").out, results.report().read_text("utf-8")):
        assert "Try other step sizes" in text
        assert "constant guess" in text
    assert small().headline()["warnings"] == []


def test_features_that_outgrow_the_memory_are_pointed_at_with_a_budget_that_holds_them():
    (warning,) = small(memory=0.002).summary["notes"]
    enough = warning.partition("memory=")[2].split()[0]
    assert small(memory=enough).summary["notes"] == []
