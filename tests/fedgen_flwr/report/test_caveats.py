"""Studies whose plain reading would mislead."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedgen_flwr
from fedgen_flwr import InputError
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import certificates_block
from fedgen_flwr.report.finding import finding, on_gains
from tests.support import HOSPITALS, command, patients, run, small

TABLE = {**HOSPITALS, "features": 0, "baselines": False}
QUICK = {"features": 0, "epochs": 2, "R": 2}


@pytest.mark.parametrize("keys", [{"unseen_clients": "east"}, {"unseen": "each"}])
def test_rows_that_every_trial_scores_bring_their_binomial_error(keys):
    sizes = (150, 150, 150, 60) if "unseen_clients" in keys else (60,) * 4
    results = run(dataset=patients(sizes), **TABLE, **keys, R=2, lr=0.001, trials=8)
    row, rows = results.means().iloc[0], results.clients.query("role == 'unseen' and trial == 0")
    count = rows["held_out_rows"].sum()
    low, high = stats.binomtest(round(row["unseen_risk"] * count), count).proportion_ci(
        method="wilson"
    )
    ratio = (row["unseen_risk_high"] - row["unseen_risk_low"]) / (high - low)
    # Four clients that are left out in turn have Student's t on three degrees of freedom.
    assert 0.95 < ratio < 1.3 if "unseen_clients" in keys else 3.18 / 1.96 < ratio < 2.5
    assert "for those rows only" in results.headline()["intervals"]


def test_what_the_intervals_cover_fits_the_data_and_the_model():
    regression = run(dataset="synthetic-regression", model="linear", trials=2).headline()
    assert regression["intervals"].endswith(
        "95% interval. Each trial draws new clients and new rows."
    )
    assert "the same random features" in small(trials=2).headline()["intervals"]
    assert "features" not in run(**QUICK, trials=2).headline()["intervals"]


def test_a_new_clients_certificate_names_the_size_that_clients_were_drawn_above():
    table = patients((1500,)).assign(site=np.repeat(np.arange(60), [40, 10] * 30))
    keys = {"dataset": table, **TABLE, "K": 4, "R": 2, "unseen": 10}
    for n, limited in ((20, True), (0, False)):
        found = run(**keys | {"n": n, "dataset": table if n else table[table["site"] % 2 == 0]})
        what = found.certificates.set_index("name")["certifies"]["new-client-mean"]
        assert what.endswith("among clients with over 20 rows") == limited


class Fragile(fedgen_flwr.Algorithm):
    """FedAvg, except that it diverges where one weight has the sign `fatal`."""

    fatal = 1

    def update(self, state, round):
        diverges = np.sign(np.sin(1e4 * round.mean[20])) == self.fatal
        return round.mean * (np.nan if diverges else 1), state


@pytest.mark.parametrize("fatal", [1, -1])  # under one of the two, the survivors look better
def test_a_rule_that_diverges_is_not_chosen_for_its_survivors(fatal, monkeypatch):
    monkeypatch.setattr(Fragile, "fatal", fatal)
    results = run(**QUICK | {"R": 1}, strategy=[f"{__name__}:Fragile", "fedavg"], trials=12)
    assert results.headline()["model"]["setting"] == {"strategy": "fedavg"}
    assert "which diverged" in results.headline()["finding"]
    assert "means of up to 12 trials" in command("show").out


def test_weights_are_compared_on_one_measure():
    results = run(dataset=patients((400, 40)), **TABLE, R=2, weights="uniform,size", trials=4)
    risks = results.runs.groupby("weights")["population_risk_unweighted"].mean()
    found = results.differences("weights", "population_risk")["mean"].item()
    assert found == pytest.approx(risks["size"] - risks["uniform"])


def test_the_easiest_data_do_not_make_the_model_to_use():
    results = run(**QUICK, noisy_clients=[1, 0], input_noise=5)
    assert results.runs["population_risk"].idxmin() == 1
    assert results.headline()["model"]["run"] == 0


def test_more_clients_on_the_same_rows_are_not_called_growth():
    run(**QUICK, K=[2, 4, 8], n=0, trials=3)
    advice = command("advise", "--gap", "0.01", "--json").json
    assert "splitting the same rows among twice the clients" in advice["growth"][0]
    assert "no K can be named" in advice["growth"][1]
    assert {slope["predicted"] for slope in advice["slopes"]} == {None}


def test_few_trials_never_rule_out_more_and_the_remedy_names_its_study():
    results = run(dataset=patients(), **TABLE, R=[2, 3], trials=3)
    (advice,) = results.advise(0)
    assert advice.trials_needed is None
    assert advice.text.endswith(f"`fedgen resume {results.path} trials=20`.")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"K": 4, "noisy_clients": 0.2}, "less than one client"),
        ({"population": "test", "unseen": 2}, "as a participation gap"),
    ],
)
def test_a_setting_that_would_measure_something_else_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**keys)


def test_a_certificate_is_not_both_shown_and_withheld():
    results = small(passes=[1, 2], update_noise=0.05, clip=1)
    headline = results.headline()
    withheld = {name for row in headline["withheld"] for name in row["name"].split(", ")}
    assert not withheld & {row["name"] for row in headline["certificates"]}
    assert "rounds reuse rows" in results.report().read_text("utf-8")


def test_a_bound_is_rounded_up_and_its_confidence_is_never_100_percent():
    record = {"name": "", "value": 0.01231, "vacuous": False, "certifies": ""}
    headline = {"model": {"among": 1, "is_picked": False}, "settings": [{}], "withheld": []}
    headline["certificates"] = [record | {"confidence": 1 - 1e-7}]
    (row,) = certificates_block(headline, with_vacuous=False).rows
    assert row[1:3] == ["0.013", "99.99999%"]


def test_baselines_keep_their_numbers_when_a_trial_can_have_none():
    keys = TABLE | {"baselines": True, "K": 2, "per_round": 1, "R": [2, 40], "trials": 8}
    results = run(dataset=patients((200, 200, 200, 50)), **keys)
    smallest = results.clients.groupby(["R", "trial"])["train_rows"].min().reset_index()
    expected = smallest.query("train_rows >= R")[["R", "trial"]]
    assert len(expected) < 16
    found = results.baselines.groupby(["R", "trial"]).size().reset_index(name="rows")
    pd.testing.assert_frame_equal(found[["R", "trial"]], expected.reset_index(drop=True))
    assert set(found["rows"]) == {4}


def rare_noise(rows=1500):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.normal(size=rows), "y": rng.random(rows) < 0.1})


def test_more_passes_are_advised_than_the_study_had_and_balance_only_without_probabilities():
    (of_svm,) = run(dataset=rare_noise(), features=0, R=1, passes=8).headline()["warnings"]
    assert "passes=40" in of_svm
    assert "class-weight=balanced" in of_svm
    (of_logistic,) = run(dataset=rare_noise(), model="logistic").headline()["warnings"]
    assert "class-weight" not in of_logistic
    assert "target-sensitivity" in of_logistic


class Forgetful(fedgen_flwr.Algorithm):
    def personalise(self, job, train):
        return 0 * job.start


def test_clients_own_models_that_are_no_better_than_guessing_are_warned_of():
    keys = {"model": "logistic", "K": 3, "strategy": ["finetune", Forgetful], "R": 2, "epochs": 9}
    (warning,) = run(**keys).headline()["warnings"]
    assert "Forgetful, the clients' own models are no better" in warning


def test_a_gain_that_is_only_rounding_is_none():
    gains = {"north": Estimate(1e-17, 1e-18, 1e-16, 3), "south": Estimate(0.02, 0, 0.04, 3)}
    assert "north" not in on_gains(gains, Amounts("error rate"))


def test_under_population_test_another_mix_of_classes_is_no_generalization_error(tmp_path):
    """The model always says 0. That is wrong for 10% of training rows and 50% of test rows."""
    rng = np.random.default_rng(0)
    for name, share in {"train": 0.1, "test": 0.5}.items():
        table = pd.DataFrame({"x": rng.normal(size=2000), "y": rng.random(2000) < share})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    results = run(dataset=tmp_path, model="logistic", population="test")
    row = results.runs.iloc[0]
    assert row["population_risk"] == pytest.approx(0.5, abs=0.03)
    assert row["generalization_error"] == pytest.approx(0, abs=1e-9)
    assert "mix of classes" in results.headline()["cautions"][0]


def test_privacy_has_no_cost_while_only_the_runs_without_noise_are_in():
    runs = pd.DataFrame({"epsilon": [np.inf], "trial": [0], "population_risk": [0.1]})
    (answer,) = finding(Sweep(runs, ("epsilon",)), {"epsilon": np.inf}, Amounts("error rate"))
    assert answer.startswith("Too few values of epsilon")
