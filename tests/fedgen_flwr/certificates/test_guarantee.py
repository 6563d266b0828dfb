"""The planned hold-out, the certified checkpoint, and the sentence that leads."""

import re

import numpy as np
import pytest
from scipy import special, stats

import fedgen_flwr
from fedgen_flwr import InputError, bounds
from fedgen_flwr.bounds.planning import planned_share
from fedgen_flwr.certificates.evidence import effective_samples
from tests.fedgen_flwr.certificates.test_certificates import (
    DELTA,
    allowed,
    final_models,
    gaussian_clients,
    true_risks,
)
from tests.support import HOSPITALS, command, patients, run, small

TRIALS = 250


def test_the_worked_values():
    assert [round(T * planned_share(T)) for T in (1000, 20_000)] == [400, 2947]
    assert bounds.holdout_binomial(4, 300).value == pytest.approx(0.030250, abs=1e-6)
    samples = effective_samples(np.array([75, 200]), np.array([0.5, 0.5]))
    assert bounds.holdout_kl((3 / 75 + 0) / 2, samples).value == pytest.approx(0.061546, abs=1e-6)


def test_a_plan_uses_no_more_than_the_rows_that_n_gives():
    results = run(held_out="plan", features=0)
    row, bound = results.runs.iloc[0], results.certificates.set_index("name").loc["holdout"]
    assert (row["train_rows"], row["held_out_rows"]) == (600, 400)
    errors = round(400 * row["population_risk"])
    assert bound["value"] == pytest.approx(stats.beta.ppf(0.95, errors + 1, 400 - errors))


@pytest.mark.parametrize(
    ("keys", "held"),
    [
        ({}, [171, 86, 26]),
        ({"weights": "uniform"}, [27] * 3),
        ({"weights": "uniform", "tune": "R", "R": [1, 2]}, [18] * 3),
    ],
)
def test_a_plan_holds_out_in_proportion_to_the_weights(keys, held):
    table = patients((400, 200, 64))
    results = run(dataset=table, **HOSPITALS, held_out="plan", features=0, baselines=False, **keys)
    assert list(results.clients["held_out_rows"]) == held


def test_a_checkpoint_is_the_earlier_model_and_the_last_one_trained_on_every_row():
    results = small(held_out="checkpoint", R=4)
    row = results.runs.iloc[0]
    assert (row["checkpoint_round"], row["train_rows"], row["held_out_rows"]) == (2, 48, 48)
    whole = small(R=4, evaluate_every=1)
    np.testing.assert_array_equal(results.model(last=True).parameters, whole.model().parameters)
    assert row["empirical_risk"] == whole.rounds["empirical_risk"][1]
    assert row["bytes_sent"] == whole.runs["bytes_sent"][0]
    assert not np.array_equal(results.model().parameters, whole.model().parameters)
    assert (results.path / "last-model.safetensors").exists()
    assert list(results.certificates["name"]) == ["checkpoint"]


def test_a_checkpoint_trains_on_all_of_a_table():
    results = run(dataset=patients(), **HOSPITALS, held_out="checkpoint", model="logistic")
    assert sum(results.model().card.trained_on[0].rows) == 420 - 42  # less the scaling's slice
    assert set(results.baselines["baseline"]) == {"alone", "pooled"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"passes": 2}, "used once"),
        ({"R": 1}, "two or more rounds"),
        ({"per_round": 2, "R": 2}, "both before and after"),
    ],
)
def test_a_checkpoint_without_new_rows_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small(held_out="checkpoint", **keys)


@pytest.mark.parametrize("held_out", ["plan", "checkpoint"])
@pytest.mark.parametrize(
    "keys", [{}, {"lr": [0.01, 0.05, 3], "tune": "lr"}], ids=["fixed", "tuned"]
)
@pytest.mark.slow
def test_unequal_clients_are_covered_and_would_not_be_if_their_rows_were_pooled(held_out, keys):
    kinds = np.random.default_rng(1).integers(2, size=3000)
    sizes, strengths = np.array([40, 300])[kinds], np.array([0.2, 2.5])[kinds]
    keys = {"K": 4, "R": 4, "features": 0, "intercept": False, "epochs": 2, "lr": 0.05} | keys
    keys["weights"] = "uniform"
    data = gaussian_clients(sizes, strengths)
    results = run(dataset=data, held_out=held_out, trials=TRIALS, baselines=False, nodes=1, **keys)
    members = results.clients["client"].astype(int).to_numpy().reshape(TRIALS, 4)
    each = true_risks(results, strengths)[results.runs["run"]]
    truth = np.take_along_axis(each, members, axis=1).mean(axis=1)
    for name, table in results.certificates.groupby("name"):
        if not name.endswith("randomised"):
            assert (table["value"].to_numpy() < truth).mean() <= allowed(TRIALS), name
    lead = results.certificates.query("name in ('holdout', 'checkpoint')")["value"].to_numpy()
    assert np.median(lead - truth) < 0.25

    clients = results.clients.assign(errors=lambda c: c["risk"] * c["held_out_rows"])
    errors, rows = (clients.groupby("run")[c].sum().round() for c in ("errors", "held_out_rows"))
    pooled = stats.beta.ppf(1 - DELTA, errors + 1, rows - errors)
    if held_out == "checkpoint":
        assert (pooled < truth).mean() > 0.3
    else:  # a plan's equal counts make pooling right
        np.testing.assert_allclose(pooled, lead)


@pytest.mark.slow
def test_the_share_of_large_errors_of_a_regression_is_covered():
    rng = np.random.default_rng(3)
    kinds = rng.integers(2, size=3000)
    sizes, noise = np.array([30, 200])[kinds], np.array([2.0, 0.3])[kinds]
    owners = np.repeat(np.arange(3000), sizes)
    x = rng.normal(size=(len(owners), 1, 2))
    data = (
        x,
        x.sum(axis=(1, 2)) + noise[owners] * rng.normal(size=len(x)),
        np.char.zfill(owners.astype(str), 4),
    )
    keys = {"model": "linear", "solver": "sgd", "intercept": False, "K": 4, "R": 2, "unseen": 30}
    keys["weights"] = "uniform"
    results = run(
        dataset=data, error_tolerance=1.0, trials=TRIALS, baselines=False, nodes=1, **keys
    )
    misfit = ((final_models(results) - 1) ** 2).sum(axis=1)
    each = 2 * special.ndtr(-1 / np.sqrt(misfit[:, None] + noise**2))
    members = results.clients.query("role == 'participant'")["client"].astype(int).to_numpy()
    truth = np.take_along_axis(each, members.reshape(TRIALS, 4), axis=1).mean(axis=1)
    assert results.runs["population_beyond_tolerance"].mean() == pytest.approx(
        truth.mean(), abs=0.02
    )
    value = results.certificates.pivot(index="run", columns="name", values="value")
    assert (value["holdout"] < truth).mean() <= allowed(TRIALS)
    assert (value["new-client-mean"] < each.mean(axis=1)).mean() <= allowed(TRIALS)
    assert value["new-client-mean"].median() < 0.7
    assert "is off by more than 1 on at most" in results.headline()["guarantee"][0]


def percent_in(sentence):
    return float(sentence.partition("at most ")[2].partition("%")[0]) / 100


def test_the_terminal_and_the_page_lead_with_one_sentence():
    shown = command("run", "features=0", "unseen=3", "trials=2").out
    results = fedgen_flwr.load()
    what, own, new = shown[shown.index("The saved model is") :].splitlines()[:3]
    assert "support vector machine" in what
    assert "1,000 rows of digits" in what
    value = results.certificates.query("run == 0").set_index("name")["value"]
    assert 0 <= percent_in(own) - value["holdout"] < 0.001
    assert 0 <= percent_in(new) - value["new-client-mean"] < 0.001
    assert "pac-bayes" not in shown
    assert "pac-bayes" in command("show", "--certificates").out
    page = (results.path / "report.html").read_text()
    assert page.index(own) < page.index("<details>")
    assert value["pac-bayes-linear"] > 0.5
    assert not re.search("<td>pac-bayes-linear[ <]", page)


def test_the_sentence_pays_for_a_setting_chosen_by_its_results_and_not_for_a_tuned_one():
    for tune, delta in (("", 0.05 / 3), ("lr", 0.05)):
        results = run(features=0, lr=[0.001, 0.01, 0.1], tune=tune)
        row = results.runs.set_index("run").loc[results.headline()["model"]["run"]]
        rows, errors = row["held_out_rows"], round(row["held_out_rows"] * row["population_risk"])
        limit = stats.beta.ppf(1 - delta, errors + 1, rows - errors)
        assert 0 <= percent_in(results.headline()["guarantee"][0]) - limit < 0.001


def test_the_planned_rows_and_clients_are_the_fewest_that_suffice():
    found = command("bound", "rows-needed", "target=0.03", "risk=0.01", "--json").json
    rows, safer = found["value"], found["terms"]["for 9 in 10 samples"]
    limits = [stats.beta.ppf(0.95, 0.01 * m + 1, 0.99 * m) for m in (rows, rows - 1)]
    assert limits[0] <= 0.03 < limits[1]
    most_errors = stats.binom.ppf(0.05, safer, 0.03) - 1
    assert stats.binom.cdf(most_errors, safer, 0.01) == pytest.approx(0.9, abs=0.06)
    clients = int(bounds.clients_needed(0.2, 0.1).value)
    assert bounds.holdout_kl(0.1, clients).value <= 0.2 < bounds.holdout_kl(0.1, clients - 1).value
    assert command("bound", "rows-needed", "target=0.03", "risk=0.04").code == 2
