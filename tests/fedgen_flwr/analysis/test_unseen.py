"""Unseen clients, and the rates of the second paper."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from clients.data.split.synthetic import COMMON, deal_regression
from clients.protocol.run import Partition, dealt_names
from fedgen_flwr import InputError, Layout, Learner
from tests.support import HOSPITALS, command, models, patients, run, small

REGRESSION = {"dataset": "synthetic-regression", "model": "linear", "R": 1, "nodes": 1}


def test_changing_the_unseen_clients_rows_leaves_the_model_unchanged():
    table, keys = patients(), {**HOSPITALS, "features": 100, "unseen": 1, "baselines": False}
    before = run(dataset=table, **keys)
    unseen = table["site"] == before.clients.query("role == 'unseen'")["client"].item()
    table.loc[unseen, ["age", "marker"]] *= -3
    after = run(dataset=table, **keys)
    np.testing.assert_array_equal(models(after), models(before))
    assert after.runs["unseen_risk"][0] > before.runs["unseen_risk"][0]


def test_unseen_clients_stay_the_same_while_K_is_swept():
    table = patients((900,)).assign(site=np.arange(900) % 15)
    clients = run(
        dataset=table, **HOSPITALS, K=[2, 9], unseen=0.2, R=2, features=0, trials=2, baselines=False
    ).clients
    unseen = clients.query("role == 'unseen'").groupby(["trial", "K"])["client"].apply(set)
    assert unseen[0, 2] == unseen[0, 9] != unseen[1, 2] == unseen[1, 9]
    assert len(unseen[0, 2]) == 3
    assert not clients.duplicated(["run", "client"]).any()


def test_weighted_means_and_percentiles_follow_from_the_clients_table():
    keys = {"unseen": 2, "features": 0, "R": 2, "weights": "uniform"}
    results = run(dataset=patients((200, 60, 120, 90)), **HOSPITALS, **keys)
    row, (trained, unseen) = (
        results.runs.iloc[0],
        (rows for _, rows in results.clients.groupby("role")),
    )
    for name in ("unseen_risk", "unseen_risk_unweighted"):
        assert row[name] == pytest.approx(unseen["risk"].mean())
    assert row["unseen_risk_weighted"] == pytest.approx(
        np.average(unseen["risk"], weights=unseen["held_out_rows"])
    )
    assert row["population_risk_weighted"] == pytest.approx(
        np.average(trained["risk"], weights=trained["train_rows"])
    )
    assert row["unseen_risk_p25"] == pytest.approx(unseen["risk"].quantile(0.25))
    assert row["participation_gap"] == pytest.approx(unseen["risk"].mean() - trained["risk"].mean())


def test_the_participation_gap_is_zero_for_iid_clients_and_positive_for_differing_ones():
    assert small(unseen=4, trials=200).sweep.estimate("participation_gap").sign == 0
    assert run(**REGRESSION, K=4, unseen=8, trials=30).sweep.estimate("participation_gap").sign == 1


@pytest.mark.parametrize("R", [1, 3])
def test_the_exact_solver_equals_least_squares_and_its_excess_risks_are_true(R):
    results = run(**REGRESSION | {"R": R}, K=5, n=20, intercept=True)
    dealt = deal_regression(Partition(K=5, n=20), 0)
    rows = np.concatenate([dealt.rows_of(name, 20).train for name in dealt_names(5)])
    fitted = LinearRegression().fit(dealt.rows.x[rows], dealt.rows.y[rows])
    np.testing.assert_allclose(
        models(results)[0, :11], [*fitted.coef_, fitted.intercept_], atol=1e-5
    )

    x = np.random.default_rng(0).normal(size=(400_000, 10))
    own = np.mean([dealt.optima[name] for name in dealt_names(5)], axis=0)
    for figure, best in (("excess_risk", dealt.optima[COMMON]), ("semi_excess_risk", own)):
        assert results.runs[figure][0] == pytest.approx(
            np.mean((fitted.predict(x) - x @ best) ** 2), rel=0.02
        )


def test_sgd_approaches_the_exact_solution():
    exact, sgd = (
        models(run(**REGRESSION, K=5, n=30, **keys))[0, :10]
        for keys in ({}, {"passes": 150, "epochs": 1, "batch_size": 30, "lr": 0.2})
    )
    np.testing.assert_allclose(sgd, exact, atol=1e-4)


@pytest.mark.slow
def test_excess_risks_fall_at_the_predicted_rates():
    results = run(**REGRESSION, K=[8, 32], n=[20, 160, 640], trials=40)
    slopes = results.slopes().set_index(["figure", "in", "at"])["slope"]
    assert slopes["excess_risk", "K", "n=20"] == pytest.approx(-1, abs=0.15)
    assert slopes["semi_excess_risk", "n", "K=32"] == pytest.approx(-1, abs=0.15)
    excess = results.means().set_index(["K", "n"])["excess_risk"]
    assert excess[32, 640] > 0.9 * excess[32, 160]
    growth = command("advise", "--gap", "0.001", "--json").json["growth"]
    assert growth[0].startswith("More clients help more.")
    assert "extrapolated" in growth[1]


def test_a_client_that_trained_the_first_model_cannot_be_unseen():
    keys = {"dataset": patients(), **HOSPITALS, "features": 0, "baselines": False}
    first = run(**keys, unseen_clients="west")
    assert run(**keys, init=first.path, unseen_clients="west").status == "finished"
    with pytest.raises(InputError, match="trained on rows of north"):
        run(**keys, init=first.path, unseen="each")


class BiasFirst(Learner):
    """Least squares on the first `used` inputs, stored behind the bias."""

    used, bend = 10, 0.0

    def __init__(self):
        self.layout = Layout(1 + self.used)

    def initial(self, rng):
        return np.zeros(self.layout.size)

    def _design(self, x):
        return np.column_stack([np.ones(len(x)), x[:, : self.used]])

    def train(self, jobs):
        return (np.linalg.lstsq(self._design(job.shard.x), job.shard.y)[0] for job in jobs)

    def predict(self, models, x):
        return (models @ self._design(x).T + self.bend * np.abs(x[:, 0]))[..., None]


class Short(BiasFirst):
    used = 4


class Bent(BiasFirst):
    bend = 0.1


@pytest.mark.parametrize("model", [BiasFirst, Short])
def test_the_excess_risk_of_a_users_learner_follows_from_its_predictions(model):
    results = run(**REGRESSION | {"model": model})
    x = np.random.default_rng(0).normal(size=(200_000, 10))
    squares = (results.estimator().predict(x) - x.sum(axis=1) / np.sqrt(10)) ** 2
    assert results.runs["excess_risk"][0] == pytest.approx(squares.mean(), rel=0.02)


def test_a_model_that_is_not_linear_gets_no_exact_excess_risk():
    assert "excess_risk" not in run(**REGRESSION | {"model": Bent}).runs
