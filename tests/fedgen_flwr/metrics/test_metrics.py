"""Metrics, probabilities, class weights and thresholds, against scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from fedgen_flwr import InputError
from fedgen_flwr.metrics.calibration import Calibration
from fedgen_flwr.metrics.calibration_slope import CalibrationSlope
from tests.support import HOSPITALS, command, patients, run

TWO_CLASSES = {
    "auc": lambda y, p, w: metrics.roc_auc_score(y, p, sample_weight=w),
    "average_precision": lambda y, p, w: metrics.average_precision_score(y, p, sample_weight=w),
    "balanced_error": lambda y, p, w: (
        1 - metrics.balanced_accuracy_score(y, p > 0.5, sample_weight=w)
    ),
    "sensitivity": lambda y, p, w: metrics.recall_score(y, p > 0.5, sample_weight=w),
    "specificity": lambda y, p, w: metrics.recall_score(~y, p < 0.5, sample_weight=w),
    "log_loss": lambda y, p, w: metrics.log_loss(y, p, sample_weight=w),
    "brier": lambda y, p, w: metrics.brier_score_loss(y, p, sample_weight=w),
    "observed_over_expected": lambda y, p, w: np.average(y, weights=w) / np.average(p, weights=w),
    "calibration_slope": lambda y, p, w: (
        LogisticRegression(C=1e9, tol=1e-8).fit(special.logit(p)[:, None], y, w).coef_[0, 0]
    ),
}
REGRESSION = {
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "r2": metrics.r2_score,
}
ALL = ",".join(TWO_CLASSES).replace("_", "-")


def groups_of_rows(results, table):
    """Return the table's rows in each risk, and those that validate, with their weights."""
    card = results.model().card
    dealt = card.trained_on[0]
    rows_of = deal_rows(Pool(sources.load(card.data), card.data.classes), dealt.deal, 0)
    clients = list(zip(dealt.clients, dealt.rows, strict=True))
    unseen = results.clients.query("role == 'unseen' and run == 0")["client"]
    indices = {
        "empirical": [rows_of(*client).train for client in clients],
        "population": [rows_of(*client).held for client in clients],
        "validation": [rows_of(*client).validation for client in clients if dealt.deal.validation],
        "unseen": [rows_of(name, 0).held for name in unseen],
    }
    sizes = dict.fromkeys(indices, dealt.rows) | {"unseen": list(map(len, indices["unseen"]))}
    return {
        group: pd.concat(
            table.iloc[index].assign(weight=size / len(index))
            for index, size in zip(parts, sizes[group], strict=True)
        )
        for group, parts in indices.items()
        if parts
    }


def assert_metrics_equal_scikit_learns(results, table, label, positive):
    model, groups = results.estimator(), groups_of_rows(results, table)
    clients = results.clients.set_index("client")
    for group in ("empirical", "population", "unseen"):
        rows = groups[group]
        y, p = (rows[label] == positive).to_numpy(), model.predict_proba(rows)[:, 1]
        for name, reference in TWO_CLASSES.items():
            is_binned = name in ("auc", "average_precision", "calibration_slope")
            limits = {"abs": 0.002, "rel": 0.005} if is_binned else {"abs": 1e-6}
            near = partial(pytest.approx, **limits)
            assert results.runs[f"{group}_{name}"][0] == near(reference(y, p, rows["weight"]))
            column = f"empirical_{name}" if group == "empirical" else name
            own = (rows["site"] == (site := rows["site"].iloc[0])).to_numpy()
            # Among one site's few rows, two scores that share a bin move the precision further.
            near = partial(pytest.approx, abs=0.01) if name == "average_precision" else near
            assert clients[column][site] == near(reference(y[own], p[own], np.ones(own.sum())))


def test_each_metric_equals_scikit_learns_by_site_and_overall():
    table = patients((300, 140, 80, 200))
    keys = HOSPITALS | {"model": "logistic", "weight_decay": 0.02, "unseen_clients": "east"}
    results = run(dataset=table, metrics=ALL, **keys)
    assert_metrics_equal_scikit_learns(results, table, "ill", "yes")

    rows = groups_of_rows(results, table)["population"].query("site == 'north'")
    y, p = rows["ill"] == "yes", results.estimator().predict_proba(rows)[:, 1]
    curves = results.curves.query("client == 'north' and weight > 0").groupby("metric")
    drawn, roc = curves.get_group("calibration_slope"), curves.get_group("auc")
    # Each point is that of five or more neighbouring rows.
    sizes = (drawn["weight"] * len(y)).round().astype(int)
    points = np.repeat(range(len(drawn)), sizes)[np.argsort(np.argsort(p))]
    assert sizes.min() >= 5
    np.testing.assert_allclose(drawn["y"], y.groupby(points).mean(), atol=1e-6)
    np.testing.assert_allclose(drawn["x"], pd.Series(p).groupby(points).mean(), atol=0.03)
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(metrics.roc_auc_score(y, p), abs=0.01)


def drawn_scores(rows, slope=1.0, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(-0.5, 1.5, rows)
    labels = (rng.random(rows) < special.expit(slope * scores)).astype(int)
    return np.column_stack([0 * scores, scores]), labels


def means(metric, outputs, labels):
    return {name: sums / len(labels) for name, sums in metric.sums(outputs, labels).items()}


def test_the_slopes_standard_error_equals_statsmodels():
    (outputs, labels), metric = drawn_scores(500, slope=0.6), CalibrationSlope()
    model = sm.Logit(labels, sm.add_constant(outputs[:, 1]))
    errors = (model.fit(disp=False, cov_type=kind).bse[1] for kind in ("nonrobust", "HC0"))
    assert metric.standard_error(means(metric, outputs, labels), 500) == pytest.approx(
        max(errors), rel=0.005
    )


@pytest.mark.parametrize(("slope", "truth"), [(1.0, 0.0), (0.3, 0.151)])
def test_the_calibration_error_loses_most_of_what_chance_adds(slope, truth):
    metric = Calibration()
    large = means(metric, *drawn_scores(400_000, slope))
    assert metric.figure(large) == pytest.approx(truth, abs=0.01)
    small = [means(metric, *drawn_scores(150, slope, seed)) for seed in range(200)]
    plain = np.mean([metric.figure(sums) for sums in small]) - truth
    corrected = np.mean([metric.unbiased(sums, 150) for sums in small]) - truth
    assert abs(corrected) < max(0.45 * plain, 0.015)


def test_the_metrics_of_a_regression_equal_scikit_learns():
    table = patients((300, 140, 80))
    keys = {"client_column": "site", "label_column": "age", "model": "linear"}
    results = run(dataset=table, metrics=",".join(REGRESSION), **keys)
    rows = groups_of_rows(results, table)["population"]
    for name, reference in REGRESSION.items():
        expected = reference(
            rows["age"], results.estimator().predict(rows), sample_weight=rows["weight"]
        )
        assert results.runs[f"population_{name}"][0] == pytest.approx(expected)


def test_an_unseen_sites_interval_allows_for_its_own_rows():
    table = patients((300, 300, 100))
    results = run(dataset=table, **HOSPITALS, model="logistic", unseen_clients="west", trials=8)
    rows = groups_of_rows(results, table)["unseen"]
    errors = (results.estimator().predict_proba(rows)[:, 1] - (rows["ill"] == "yes")) ** 2
    found = results.means("unseen_brier").iloc[0]
    half = found["unseen_brier_high"] - found["unseen_brier"]
    assert half == pytest.approx(1.96 * errors.sem(), rel=0.35)


def test_only_models_that_are_trained_for_it_give_probabilities(tmp_path):
    (table := patients()).to_csv(path := tmp_path / "patients.csv", index=False)
    results = run(dataset=path, **HOSPITALS, model="mlp,svm", hidden="8", R=2, baselines=False)
    assert list(results.runs["population_brier"].notna()) == [True, False]
    assert results.runs["population_auc"].min() > 0.85
    assert not hasattr(results.estimator(1), "predict_proba")
    results.model(0).save(saved := tmp_path / "mlp.safetensors")
    printed = pd.DataFrame(command("predict", saved, path, "--json").json)
    np.testing.assert_allclose(
        printed["probability_yes"], results.estimator(0).predict_proba(table)[:, 1], atol=1e-6
    )
    with pytest.raises(InputError, match="needs probabilities"):
        run(dataset=path, **HOSPITALS, metrics="brier")


def test_the_coefficients_are_in_the_columns_own_units():
    table = patients((600,)).dropna()
    results = run(dataset=table, **HOSPITALS, model="logistic", weight_decay=0)
    rows = groups_of_rows(results, table)["empirical"]
    x = rows[["age", "marker"]].assign(none=rows["pain"] == "none", severe=rows["pain"] == "sévère")
    fit = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-10).fit(x, rows["ill"])
    ours = results.coefficients().set_index("input")["coefficient"]
    found = [
        *ours[["age", "marker"]],
        *(ours[["pain = none", "pain = sévère"]] - ours["pain = mild"]),
    ]
    assert found == pytest.approx(fit.coef_[0], rel=1e-4)
    assert ours["(intercept)"] + ours["pain = mild"] == pytest.approx(fit.intercept_[0], rel=1e-4)


def rare(rows=3000):
    rng = np.random.default_rng(0)
    y = rng.random(rows) < 0.06
    table = pd.DataFrame({"a": rng.normal(size=rows) + 1.5 * y, "b": rng.normal(size=rows)})
    return table.assign(label=y.astype(int), site=rng.choice(["x", "y"], rows))


@pytest.mark.parametrize(
    "keys",
    [{"model": "logistic", "solver": "sgd"}, {"features": 600}, {"model": "mlp", "hidden": "8"}],
)
def test_balanced_classes_find_the_rare_one(keys):
    keys = keys | {"client_column": "site", "baselines": False, "epochs": 2}
    runs = run(dataset=rare(6000), class_weight="none,balanced", trials=3, **keys).runs
    plain, balanced = (
        runs.query(f"class_weight == '{name}'").mean(numeric_only=True)
        for name in ("none", "balanced")
    )
    assert balanced["sensitivity"] > plain["sensitivity"] + 0.3
    assert balanced["sensitivity"] + balanced["specificity"] > 1.35  # at best both are 0.77


def test_balanced_exact_logistic_regression_is_scikit_learns_with_those_weights():
    keys = {"client_column": "site", "model": "logistic", "weight_decay": 0}
    results = run(dataset=(table := rare()), class_weight="balanced", **keys)
    rows, weights = (
        groups_of_rows(results, table)["empirical"],
        results.model().card.task.class_weights,
    )
    assert weights[1] / weights[0] == pytest.approx(0.94 / 0.06, rel=0.4)
    fit = LogisticRegression(
        C=1e12, class_weight=dict(enumerate(weights)), solver="newton-cg", tol=1e-10
    )
    fit.fit(rows[["a", "b"]], rows["label"], rows["weight"])
    assert list(results.coefficients()["coefficient"][:2]) == pytest.approx(fit.coef_[0], abs=1e-5)
    assert not results.headline()["warnings"]


def test_the_threshold_is_chosen_on_validation_rows_and_measured_on_others():
    keys = {"client_column": "site", "model": "logistic", "target_sensitivity": 0.9}
    results = run(dataset=(table := rare()), **keys)
    model, groups = results.estimator(), groups_of_rows(results, table)

    def found(rows, flagged):
        return metrics.recall_score(rows["label"], flagged, sample_weight=rows["weight"])

    held, validation = groups["population"], groups["validation"]
    assert not set(held.index) & set(validation.index)
    scores, threshold = model.decision_function(validation), results.runs["threshold"][0]
    assert (
        found(validation, scores > threshold + 0.1)
        < 0.9
        <= found(validation, model.flag(validation))
    )
    assert results.runs["population_sensitivity_at_threshold"][0] == pytest.approx(
        found(held, model.flag(held))
    )


def test_one_table_has_the_models_and_their_baselines_and_a_sentence_says_who_gains():
    keys = HOSPITALS | {"model": "logistic,svm", "features": 0, "R": 2, "trials": 6}
    results = run(
        dataset=patients((400, 300, 22)), weight_decay=[1e-4, 1e-2], tune="weight-decay", **keys
    )
    table, baselines = results.methods().set_index("model"), results.baselines
    for (model, kind), rows in baselines.groupby(["model", "baseline"]):
        assert table[f"{kind}_risk"][model] == pytest.approx(
            np.average(rows["risk"], weights=rows["train_rows"])
        )
    assert table["pooled_risk"]["logistic"] == pytest.approx(
        table["population_risk"]["logistic"], abs=0.03
    )
    assert "error is lower for west (by 12 points)" in results.headline()["gains"]
