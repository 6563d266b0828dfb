"""The intervals against statsmodels and SciPy. tests/intervals measures their coverage."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr.analysis.intervals import estimate, number, of_trained_models
from tests.intervals.worlds import World
from tests.support import HOSPITALS, patients, run


def test_one_trials_error_has_wilsons_interval_on_its_held_out_rows():
    results = run(dataset=patients(), label_column="ill", model="logistic", K=2)
    (row,), means = results.runs.to_dict("records"), results.means().iloc[0]
    rows = row["held_out_rows"]
    expected = proportion_confint(row["population_risk"] * rows, rows, method="wilson")
    assert means[["population_risk_low", "population_risk_high"]].tolist() == pytest.approx(
        expected
    )
    for figure in (name for name in means.index if f"{name}_low" in means):
        assert means[f"{figure}_low"] < means[f"{figure}_high"], figure
    assert {"population_calibration_slope", "population_observed_over_expected"} <= set(means.index)
    assert "population_calibration" not in means
    assert results.headline()["finding"].startswith("The model that was trained is wrong for")


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.29, 1.0])
def test_trials_that_agree_give_no_certainty_and_trials_that_differ_no_wider_interval(rate):
    def width(*rates):
        found = of_trained_models(np.array(rates), error_of_a_share(rate, 100.0), 0.2, (0, 1))
        assert 0 <= found.low <= found.mean <= found.high <= 1
        return found.high - found.low

    assert width(rate) > width(rate, rate) > width(*[rate] * 1000) > width(rate) / 6
    assert width(max(2 * rate - 1, 0), min(2 * rate, 1)) <= width(rate) + 1e-12
    assert np.isnan(estimate(np.array([rate, rate])).high)


def test_settings_that_agree_in_every_trial_differ_by_at_most_a_few_rows():
    results = run(dataset=patients(), label_column="ill", model="logistic", R="10,12", trials=3)
    (found,) = results.differences("R", "population_risk").to_dict("records")
    held, trained = results.runs[["held_out_rows", "train_rows"]].iloc[0]
    half = stats.t.ppf(0.975, 2) * np.sqrt(2 * (1 / 3 + held / trained)) / held
    assert (found["mean"], found["high"]) == pytest.approx((0, half), rel=0.02)


@pytest.mark.parametrize("unseen", ["each", 0.2])
def test_new_clients_count_once_however_many_trials_there_are(unseen):
    world, rng = World((200,) * 5, spread=1, skewed=True), np.random.default_rng(3)
    keys = {"client_column": "site", "model": "logistic", "metrics": "", "R": 4, "trials": 8}
    results = run(dataset=world.table(rng, world.sites(rng, 5)), unseen=unseen, **keys)
    risks = results.clients.query("role == 'unseen'").groupby("client")["risk"].mean()
    mean, low, high = results.means("unseen_risk").filter(like="unseen_risk").iloc[0]
    half = stats.t.ppf(0.975, len(risks) - 1) * risks.sem()
    assert low <= max(mean - half, 0) + 1e-9
    assert mean + half <= high < mean + 2.5 * half
    assert f"clients like the {len(risks)} that were left out" in results.headline()["finding"]


def test_a_site_with_one_class_costs_no_metric_at_new_clients():
    table = patients((200, 150, 100, 6))
    table.loc[table["site"] == table["site"].iloc[-1], "ill"] = "no"
    results = run(dataset=table, **HOSPITALS, model="logistic", unseen="each")
    areas = results.clients.query("role == 'unseen'")["auc"]
    found = results.means("unseen_auc").iloc[0]
    assert areas.count() == 3
    assert found["unseen_auc_low"] < found["unseen_auc"] == pytest.approx(areas.mean())


def test_the_guarantee_has_the_saved_models_own_error_beside_it():
    results = run(dataset=patients(), **HOSPITALS, model="logistic", trials=4)
    own = results.runs["population_risk"][results.headline()["model"]["run"]]
    assert f"{own:.1%}" != f"{results.runs['population_risk'].mean():.1%}"
    assert f"Its own measured share is {own:.1%}" in results.headline()["guarantee"][0]


def test_a_bound_for_new_clients_is_judged_by_guessing_at_new_clients():
    """Only the clients that train have a rare class, so guessing does well there alone."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.repeat([f"s{at:02d}" for at in range(40)], 50)})
    keys = {"client_column": "site", "model": "logistic", "unseen": 20, "metrics": ""}

    def study(shares):
        y = (rng.random(len(table)) < shares).astype(int)
        return run(dataset=table.assign(x=y + rng.normal(0, 0.1, len(y)), y=y), **keys)

    unseen = study(0.5).clients.query("role == 'unseen'")["client"]
    results = study(np.where(table["site"].isin(unseen), 0.5, 0.05))
    bound = results.certificates.set_index("name").loc["new-client-mean"]
    assert results.runs["guess_risk"][0] < bound["value"] < results.runs["new_client_guess_risk"][0]
    assert results.runs["new_client_guess_risk"][0] == pytest.approx(0.49, abs=0.03)
    assert not bound["vacuous"]
    assert "guessing" not in results.headline()["guarantee"][1]


def test_more_trials_are_advised_only_where_they_narrow_the_interval():
    keys = {"label_column": "ill", "model": "logistic", "solver": "exact", "K": 2}
    table = patients().assign(day=lambda rows: rows.index)
    assert "more trials" in run(dataset=table, **keys).headline()["next"]
    assert "more trials" not in run(dataset=table, time_column="day", **keys).headline()["next"]


def test_a_tie_is_rounded_alike_in_a_sentence_and_in_a_table():
    assert number(np.float64(0.975), 0.2) == number(0.975, 0.2)
