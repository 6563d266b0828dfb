"""`fedgen evaluate`, its refitted intercept and the decision curve, against other libraries."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special
from sklearn import metrics

import fedgen_flwr
from fedgen_flwr.model.estimator import Estimator
from fedgen_flwr.model.saved import open_model
from tests.fedgen_flwr.metrics.test_metrics import groups_of_rows
from tests.support import HOSPITALS, command, patients, run

NEW = patients((300,), seed=5).assign(age=lambda rows: rows["age"] + 8)
IS_ILL = (NEW["ill"] == "yes").to_numpy()


@pytest.fixture
def new(tmp_path):
    NEW.to_csv(path := tmp_path / "new.csv", index=False)
    return path


def study(**keys):
    return run(dataset=patients(), **HOSPITALS | {"model": "logistic", "baselines": False} | keys)


def test_it_gives_a_studys_metrics_with_intervals_and_a_report(new, out):
    results = study()
    found = command("evaluate", results.path, new, "--json").json["metrics"]
    p = results.estimator().predict_proba(NEW)[:, 1]
    fit = sm.Logit(IS_ILL, sm.add_constant(special.logit(p))).fit(disp=0)
    expected = {
        "auc": metrics.roc_auc_score(IS_ILL, p),
        "sensitivity": metrics.recall_score(IS_ILL, p > 0.5),
        "specificity": metrics.recall_score(~IS_ILL, p <= 0.5),
        "brier": metrics.brier_score_loss(IS_ILL, p),
        "calibration_slope": fit.params[1],
        "observed_over_expected": IS_ILL.sum() / p.sum(),
    }
    assert list(expected) == results.summary["metrics"]
    for name, value in expected.items():
        assert found[f"{name}_low"] < found[name] == pytest.approx(value, abs=2e-3)
    assert found["calibration_slope_high"] == pytest.approx(fit.conf_int()[1, 1], abs=0.05)
    assert not (out / "evaluations").exists()

    printed = command("evaluate", results.path, new).out
    (page,) = out.glob("evaluations/new-*.html")
    assert f"Report: {page}" in printed
    assert page.read_text().count("<figure>") == 3
    assert fedgen_flwr.load().path == results.path


def test_a_model_without_probabilities_has_no_calibration_and_no_refit(new, tmp_path):
    results = study(model="svm", features=20, R=1)
    found = command("evaluate", results.path, new, "--json").json["metrics"]
    assert {name for name in found if "_" not in name} == {"auc", "sensitivity", "specificity"}
    refused = command("evaluate", results.path, new, "--recalibrate", tmp_path / "copy.safetensors")
    assert (refused.code, (tmp_path / "copy.safetensors").exists()) == (2, False)


def test_the_refitted_intercept_is_statsmodels_and_has_no_certificate(new, tmp_path):
    results, copy = study(target_sensitivity=0.9), tmp_path / "copy.safetensors"
    found = command("evaluate", results.path, new, "--recalibrate", copy, "--json").json
    before, after = results.estimator(), Estimator(open_model(copy))
    scores = before.decision_function(NEW)
    fit = sm.GLM(IS_ILL, np.ones(len(NEW)), sm.families.Binomial(), offset=scores).fit()
    assert found["intercept_shift"] == pytest.approx(fit.params[0], abs=1e-5)
    np.testing.assert_allclose(after.decision_function(NEW), scores + fit.params[0], atol=1e-4)
    np.testing.assert_array_equal(after.flag(NEW), before.flag(NEW))

    NEW[::-1].to_csv(new, index=False)
    assert "would flatter it" in command("evaluate", copy, new).err
    assert "exists" in command("evaluate", results.path, new, "--recalibrate", copy).err
    assert study(init=str(copy)).certificates.empty


@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_a_linear_regression_then_has_the_new_sites_mean(solver, new, tmp_path):
    results = study(model="linear", label_column="age", solver=solver)
    command(
        "evaluate",
        results.path,
        new,
        "--recalibrate",
        copy := tmp_path / "copy.safetensors",
        "--json",
    )
    assert Estimator(open_model(copy)).predict(NEW).mean() == pytest.approx(NEW["age"].mean(), 1e-5)


@pytest.mark.parametrize("masked", [False, True])
def test_the_decision_curve_is_that_of_the_held_out_rows(masked):
    table = patients((1500, 1500))
    results = run(dataset=table, **HOSPITALS, model="logistic", secure_sums=masked, baselines=False)
    held = groups_of_rows(results, table)["population"]
    p, y = results.estimator().predict_proba(held)[:, 1], (held["ill"] == "yes").to_numpy()
    curve = results.decision_curve().query("threshold <= 0.8")
    t = curve[["threshold"]].to_numpy()
    expected = ((p >= t) * np.where(y, 1, -t / (1 - t))).mean(axis=1)
    np.testing.assert_allclose(curve["model"], expected, atol=0.02)
    np.testing.assert_allclose(curve["treat_all"], np.where(y, 1, -t / (1 - t)).mean(1), atol=1e-5)


def test_labels_that_are_the_wrong_way_round_are_not_recalibrated(new, tmp_path):
    NEW.assign(ill=np.where(IS_ILL, "no", "yes")).to_csv(new, index=False)
    outcome = command("evaluate", study().path, new, "--recalibrate", tmp_path / "a.safetensors")
    assert "worse than chance" in outcome.err
    assert not (tmp_path / "a.safetensors").exists()


def test_among_inputs_of_few_values_trained_rows_are_known_by_their_label_too(new):
    columns = ["site", "pain", "ill", "marker"]
    old = patients()[columns].dropna()
    keys = {"label_column": "marker", "model": "linear", "held_out": 0, "independent_rows": True}
    results = run(dataset=old, **HOSPITALS | keys)
    fresh = NEW[columns].dropna().assign(marker=lambda rows: rows["marker"] + 0.005)
    pd.concat([fresh, old[:120]]).to_csv(new, index=False)
    assert command("evaluate", results.path, new, "--json").json["rows"] == len(fresh)
