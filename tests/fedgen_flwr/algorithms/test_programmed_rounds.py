"""Selecting clients, seeing who sent what, a client's loss, the downlink, and own numbers."""

import numpy as np
import pytest
from scipy import special
from sklearn.metrics import hinge_loss, log_loss, mean_squared_error

import fedgen_flwr
from examples.power_of_choice import PowerOfChoice
from fedgen_flwr import Algorithm, InputError, LocalRule, Update
from tests.fedgen_flwr.algorithms import toy
from tests.fedgen_flwr.study.test_resume import interrupt_after
from tests.support import ROOT, models, run

TINY = {"K": 4, "n": 20, "R": 3, "features": 0, "schedule": "epochs"}
SEEN = []


@pytest.mark.parametrize("name", ["power_of_choice", "ifca", "fedbuff"])
def test_an_example_has_at_most_40_lines(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) <= 40


def test_each_example_under_each_fault_equals_a_plain_version():
    toy.assert_all_equal_their_plain_versions(run(**toy.STUDY))


@pytest.mark.parametrize("calls", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_they_do_so_after_a_resume_too(calls, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_after(patch, calls)
        with pytest.raises(KeyboardInterrupt):
            run(**toy.STUDY, nodes=1)
    assert (fedgen_flwr.load().path / "checkpoint.safetensors").exists()
    toy.assert_all_equal_their_plain_versions(fedgen_flwr.resume(progress=False))


class FirstTwoLater(Algorithm):
    def select(self, state, draw):
        return [] if draw.number == 1 else [1, 0]


def test_clients_that_are_never_selected_count_in_the_error_and_the_guarantee():
    results = run(**TINY, strategy=FirstTwoLater, update_noise=0.01, unseen=2)
    own, row = results.clients.query("role == 'participant'"), results.runs.iloc[0]
    assert list(own["rounds_trained"]) == [2, 2, 0, 0]
    assert list(results.rounds["round"]) == [2, 3]
    assert row["train_rows"] == 40
    assert row["empirical_risk"] == pytest.approx(own["empirical_risk"][:2].mean())
    assert row["population_risk"] == pytest.approx(own["risk"].mean())
    assert "all 4 clients" in results.headline()["guarantee"][0]
    assert set(results.certificates["name"]) == {"holdout", "new-client-mean"}
    assert "selects clients" in " ".join(results.withheld["reason"])


class Idle(Algorithm):
    def select(self, state, draw):
        return draw.drawn


def test_selecting_the_drawn_clients_is_fedavg():
    found = models(run(**TINY, per_round=2, strategy=["fedavg", Idle]))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("picked", [[0, 0], [4], [-1], [True] * 4, ["client-000000"], None, 1])
def test_a_selection_that_is_no_list_of_clients_is_refused(picked):
    class Wrong(Algorithm):
        def select(self, state, draw):
            return picked

    with pytest.raises(InputError, match="`select` returned"):
        run(**TINY, strategy=Wrong)


class Nosy(Algorithm):
    keeps_privacy = True

    def prepare(self, job):
        job.loss(job.start)


class Apart(Algorithm):
    needs_sent = True


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": PowerOfChoice, "schedule": "shards"}, "Set schedule=epochs"),
        ({"strategy": Idle, "epsilon": 1}, "epsilon must know ahead"),
        ({"strategy": Idle, "secure_sums": True}, "every site in every total"),
        ({"strategy": Apart, "secure_sums": True}, "only totals"),
        ({"strategy": Nosy, "epsilon": 1}, "job.loss or job.predict"),
    ],
)
def test_no_way_round_a_promise_is_open(keys, message):
    with pytest.raises(InputError, match=message):
        run(**TINY | keys)


class Scoring(Algorithm):
    def finish(self, job, trained):
        SEEN.append((job.loss(trained), job.predict(trained), job.shard.y))
        return Update(trained)


@pytest.mark.parametrize(
    ("keys", "loss"),
    [
        ({"features": 30}, lambda y, out: hinge_loss(y, out[:, 1] - out[:, 0], labels=[0, 1])),
        ({"model": "mlp"}, lambda y, out: log_loss(y, special.softmax(out, 1), labels=range(10))),
        ({"model": "linear", "dataset": "synthetic-regression"}, mean_squared_error),
    ],
)
def test_a_jobs_loss_is_scikit_learns_on_its_shard_alone(keys, loss):
    SEEN.clear()
    keys = {"K": 2, "n": 20, "R": 2, "epochs": 2, "nodes": 1, "solver": "sgd"} | keys
    scored = run(**keys, strategy=Scoring)
    assert [len(labels) for _, _, labels in SEEN] == [10] * 4
    for found, outputs, labels in SEEN:
        assert found == pytest.approx(loss(labels, outputs), rel=1e-4)
    np.testing.assert_allclose(models(scored), models(run(**keys)), atol=1e-6)


class Meddling(LocalRule):
    def begin(self, module, job):
        job.loss(0 * job.start)


def test_a_learner_cannot_score_another_model_while_it_trains():
    with pytest.raises(InputError, match="for an algorithm's hooks"):
        run(model="mlp", K=1, n=4, R=1, local=Meddling, strategy=Scoring)


class Named(Algorithm):
    needs_sent = needs_models = True

    def finish(self, job, trained):
        number = int(job.client[-1])
        return Update(None if number == 2 else 0 * trained + number, send={"n": np.array(number)})

    def bytes_down(self, state, round):
        return 100

    def update(self, state, round):
        assert list(round.models[:, 0]) == list(round.clients)
        assert all(sent["n"] == int(round.names[at][-1]) for at, sent in round.sent.items())
        round.record(senders=len(round.sent), models=len(round.models), at=round.number)
        return round.mean, state


def test_the_server_sees_who_sent_what_and_its_numbers_reach_the_tables():
    results = run(**TINY | {"K": [4, 3]}, strategy=Named, nodes=2)
    rounds = results.rounds.query("K == 4")
    assert list(rounds["strategy_at"]) == list(rounds["round"]) == [1, 2, 3]
    assert results.runs[["strategy_senders", "strategy_models"]].to_numpy().tolist() == [
        [4, 3],
        [3, 2],
    ]
    assert rounds["bytes_sent"].diff().iloc[1] == 4 * 100 + 3 * 4 * 64 + 4 * 4
