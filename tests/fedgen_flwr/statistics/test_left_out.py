"""Sites that are left out, by a refit or by themselves, against a loop over scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

from clients.data.read import new_rows
from clients.learners.encoders import Standardise
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, patients, run

TABLE = patients((150, 120, 100, 80))
LOGISTIC = HOSPITALS | {"model": "logistic"}
MEASURES = ["risk", "auc", "calibration_slope", "observed_over_expected"]


def inputs_of(table, card, folder):
    """Return a table's inputs as a model scales them, since the penalty depends on that."""
    table.to_csv(path := folder / "rows.csv", index=False)
    raw = new_rows.read_file(path, card.data, card.schema, labelled=False).x
    return Standardise(card.task.scaling)(raw).astype(float)


def by_a_loop(table, y, results, folder):
    """Return each site's figures under scikit-learn's logistic regression of the other sites."""
    rows, runs = {}, results.runs
    for site in sorted(table["site"].unique()):
        own = runs[runs["left_out"] == site] if "left_out" in runs else runs
        x, is_out = inputs_of(table, results.card(own["run"].item()), folder), table["site"] == site
        fit = LogisticRegression(C=1e4 / (~is_out).sum(), solver="newton-cholesky", tol=1e-10)
        scores, labels = fit.fit(x[~is_out], y[~is_out]).decision_function(x[is_out]), y[is_out]
        slope = sm.Logit(labels.to_numpy(), sm.add_constant(scores)).fit(disp=0).params[1]
        ratio = labels.sum() / special.expit(scores).sum()
        rows[site] = ((scores > 0) != labels).mean(), roc_auc_score(labels, scores), slope, ratio
    return pd.DataFrame(rows, MEASURES).T


def left_out(results):
    return pd.DataFrame(results.headline()["sites_left_out"]).set_index("site")


def assert_equal_to_a_loop(table, y, keys, folder):
    refit = run(dataset=table, **keys, unseen="each", held_out=0)
    expected = by_a_loop(table, y, refit, folder)
    for measure, tolerance in zip(MEASURES, (1e-9, 1e-3, 5e-3, 1e-4), strict=True):
        np.testing.assert_allclose(left_out(refit)[measure], expected[measure], atol=tolerance)
    stepped = left_out(run(dataset=table, **keys, held_out=0))
    np.testing.assert_allclose(stepped["auc"], expected["auc"], atol=0.01)
    return refit, expected, stepped


def test_both_methods_agree_with_a_loop_and_the_range_with_its_formula(tmp_path):
    refit, expected, stepped = assert_equal_to_a_loop(
        TABLE, TABLE["ill"] == "yes", LOGISTIC, tmp_path
    )
    np.testing.assert_allclose(stepped[MEASURES], expected, atol=0.03)
    assert refit.clients.query("role == 'unseen'")["held_out_rows"].sum() == len(TABLE)

    rows = TABLE.groupby("site").size()
    y = np.log((expected["risk"] * rows + 0.5) / ((1 - expected["risk"]) * rows + 0.5))
    ends = stats.t.interval(0.95, 3, y.mean(), y.std() * np.sqrt(1 + 1 / 4))
    found = refit.new_site().set_index("measure")
    np.testing.assert_allclose(found.loc["risk", ["low", "high"]].tolist(), special.expit(ends))
    assert found.index.tolist() == MEASURES
    assert set(found["method"]) == {"refit"}


@pytest.mark.slow
def test_they_do_so_on_four_real_hospitals(real_data, tmp_path):
    table = pd.read_csv(real_data / "heart-disease/train.csv").drop(columns="num")
    table["chol"] = table["chol"].replace(0, np.nan)
    keys = LOGISTIC | {"label_column": "disease"}
    assert_equal_to_a_loop(table, table["disease"] == 1, keys, tmp_path)


@pytest.mark.parametrize("keys", [{}, {"weights": "uniform"}])
def test_a_linear_regression_is_left_out_exactly_even_with_a_category_of_one_site(keys, tmp_path):
    table = TABLE.copy()
    table.loc[:30, "pain"] = "only north's"
    table.loc[:30, "age"] += 40
    results = run(
        dataset=table, **HOSPITALS | {"label_column": "age"}, model="linear", held_out=0, **keys
    )
    x, y, found = inputs_of(table, results.card(0), tmp_path), table["age"], left_out(results)
    weights = 1 / table.groupby("site")["age"].transform("size") ** len(keys)
    for site in found.index:
        is_in = table["site"] != site
        fit = LinearRegression(tol=1e-9).fit(x[is_in], y[is_in], weights[is_in])
        squares = (fit.predict(x[~is_in]) - y[~is_in]) ** 2
        assert found.loc[site, "risk"] == pytest.approx(squares.mean(), rel=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"label_column": "pain"},
        {"class_weight": "balanced", "weight_decay": 0.05},
        {"group_column": "patient", "drop_columns": ""},
    ],
)
def test_one_step_is_near_the_refit_with_more_classes_weights_or_groups(keys):
    table = patients((400, 300, 300, 200)).assign(patient=lambda rows: rows.index * 2 // 3)
    keys = LOGISTIC | {"dataset": table, "held_out": 0, "drop_columns": "patient"} | keys
    stepped, refit = (left_out(run(**keys, **more)) for more in ({}, {"unseen": "each"}))
    np.testing.assert_allclose(stepped["risk"], refit["risk"], atol=0.02)


def test_the_reserved_rows_are_not_scored_and_masks_only_blur_the_range():
    keys = LOGISTIC | {"dataset": patients((250, 220, 200, 180)), "baselines": False}
    plain, masked = (run(**keys, secure_sums=one) for one in (False, True))
    dealt = plain.clients[["train_rows", "held_out_rows"]].sum(axis=1)
    errors = plain.clients["left_out_risk"] * dealt
    np.testing.assert_allclose(errors, errors.round(), atol=1e-9)
    exact, blurred = plain.new_site(), masked.new_site()
    moved = (blurred["typical"] - exact["typical"]).abs() / (exact["high"] - exact["low"])
    assert moved.between(1e-6, 0.15).all()
    assert masked.headline()["sites_left_out"] == []
    assert masked.clients.filter(like="left_out").empty


def test_a_step_that_is_too_long_gives_no_range():
    table = patients((900, 100, 100, 100))
    north = table["site"] == "north"
    table.loc[north, "ill"] = np.where(table.loc[north, "age"] < 45, "yes", "no")
    results = run(dataset=table, **LOGISTIC, held_out=0)
    (found,) = results.new_site().to_dict("records")
    assert found["withheld"] == "step too long"
    assert np.isnan(found["low"])
    assert results.headline()["sites_left_out"] == []
    refit = left_out(run(dataset=table, **LOGISTIC, held_out=0, unseen="each"))
    stepped = results.clients.set_index("client")["left_out_observed_over_expected"]
    assert abs(stepped["north"] - refit.loc["north", "observed_over_expected"]) > 0.05


@pytest.mark.parametrize(
    ("table", "keys", "reason", "words"),
    [
        (patients(), {}, "few sites", "takes at least four sites"),
        (patients(), {"unseen": "each"}, "few sites", "takes at least four sites"),
        (TABLE, {"solver": "sgd", "R": 1}, "not left out", "set unseen=each"),
        (
            TABLE.assign(ill=TABLE["ill"].mask(TABLE.index >= 373, "no")),
            {},
            "few sites",
            "each class",
        ),
    ],
)
def test_without_a_range_the_study_says_why(table, keys, reason, words):
    results = run(dataset=table, **LOGISTIC, **keys, baselines=False)
    assert results.new_site()["withheld"].tolist() == [reason]
    assert words in " ".join(results.headline()["new_site_finding"])


def test_a_sweep_has_a_range_for_each_setting_and_made_up_clients_have_none():
    swept = run(dataset=TABLE, **LOGISTIC, weight_decay=[0.001, 1], trials=2, baselines=False)
    slopes = swept.new_site().query("measure == 'calibration_slope'")
    assert slopes["weight_decay"].tolist() == [0.001, 1]
    assert slopes["typical"].iloc[1] > 2 * slopes["typical"].iloc[0]
    mixed = run(dataset=TABLE.drop(columns="site"), label_column="ill", model="logistic", K=4)
    assert mixed.new_site().empty


def test_the_standard_procedure_prints_each_site_and_draws_the_forest_plot(tmp_path, out):
    TABLE.to_csv(path := tmp_path / "rows.csv", index=False)
    keys = "label-column=ill client-column=site model=logistic unseen=each held-out=0 name=each"
    printed = command("run", f"dataset={path}", *keys.split()).out
    page = (out / "each/report.html").read_text()
    for text in (printed, page):
        assert "At one new site, expect an error of" in text
        assert "It assumes a site like these" in text
        assert "Newton" not in text
    assert "Each site, left out" in printed
    assert (out / "each/figures/new-site.pdf").exists()
    with pytest.raises(InputError, match="can have unseen=each"):
        run(dataset=TABLE, **HOSPITALS, model="effects", unseen="each")


@pytest.mark.parametrize("keys", [{}, {"secure_sums": True}, {"unseen": "each"}])
def test_sites_with_few_events_count_in_the_error_and_leave_no_biased_ratio(keys):
    rng, events = np.random.default_rng(0), (13, 11, 9, 3, 3, 13)
    table = pd.DataFrame({"site": np.repeat([*"abcdef"], 300), "age": rng.normal(size=1800)})
    table["ill"] = np.concatenate([np.arange(300) < count for count in events])
    found = run(dataset=table, **LOGISTIC, held_out=0, **keys).new_site().set_index("measure")
    assert found["sites"].to_dict() == {"risk": 6, "auc": 4, "calibration_slope": 4}
    assert found.loc["risk", "low"] < 3 / 300


def test_classes_that_are_separated_end_no_study():
    table = TABLE.assign(ill=TABLE["age"] > 55)
    results = run(dataset=table, **LOGISTIC, weight_decay=0, R=200, held_out=0, evaluate_every=0)
    (risk,) = results.new_site().query("measure == 'risk'").to_dict("records")
    assert risk["withheld"] or risk["typical"] < 0.02
