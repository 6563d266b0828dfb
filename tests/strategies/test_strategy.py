"""The Strategy, mostly in a toy Flower app whose numbers can be worked out by hand."""

import random
import tracemalloc

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

import fedgen_flwr
from clients import node
from clients.data.split import row_sets
from fedgen_flwr import InputError, RunError, client_app
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.study import recorder
from tests.plugins import AddMean
from tests.support import SMALL, models, on_grid, run, small


def toy(clients, *, one_node=False, start=None, **keys):
    """`clients` maps a name to the value of all its rows, and their number. Labels equal rows."""

    def rows(context):
        own = list(clients) if one_node else [list(clients)[context.node_config["partition-id"]]]
        return {
            name: (
                np.full((clients[name][1], 1), clients[name][0]),
                np.full(clients[name][1], clients[name][0]),
            )
            for name in own
        }

    grid = LocalGrid.simulating(
        fedgen_flwr.make_client_app(AddMean, rows), 1 if one_node else len(clients)
    )
    keys = {"weights": "uniform"} | keys
    strategy = fedgen_flwr.make_strategy(
        **{"classes": "none", "R": 1, "held_out": 0.5, "report": False, **keys}
    )
    assert isinstance(strategy, Strategy)
    result = strategy.start(grid, **(start or {}))
    return result, result.arrays["models"].numpy()[0].tolist()


TWO = {"a": (1.0, 4), "b": (4.0, 10)}


@pytest.mark.parametrize("one_node", [False, True])
def test_two_toy_clients_give_the_exact_mean_and_counters_stay_whole(one_node):
    result, model = toy(TWO, one_node=one_node)
    assert model == [2.5, 2.5, 2.5, 4]  # the counter is (2 + 5) / 2, rounded
    assert result.evaluate_metrics_clientapp[1]["population_risk"] == [1.5**2]
    assert result.evaluate_metrics_clientapp[1]["bytes_sent"] == [2 * 2 * 4 * 4]


def test_size_weights_apply_to_the_model_its_buffers_and_the_risks():
    result, model = toy({"a": (1.0, 4), "b": (5.0, 12)}, weights="size")
    assert model == [4, 4, 4, 5]
    assert result.evaluate_metrics_clientapp[1]["empirical_risk"] == [(2 * 9 + 6 * 1) / 8]


@pytest.mark.parametrize("one_node", [False, True])
def test_a_relay_hands_on_the_weights_and_averages_the_intercept(one_node):
    assert toy(TWO, one_node=one_node, strategy="relay", R=2)[1] == [10, 5, 10, 7]


def test_a_server_optimizer_does_not_step_the_buffers():
    model = toy(TWO, strategy="fedadam")[1]
    assert model[0] == pytest.approx(0.003, rel=0.01)
    assert model[2] == 2.5


def test_a_model_that_is_not_finite_is_reported_with_its_client_and_round():
    with pytest.raises(RunError, match="model of client b is not finite in round 2"):
        toy(
            {"a": (1.0, 4), "b": (1.5e38, 4)},
            R=2,
            evaluate_every=0,
            strategy="fedavgm",
            server_lr=2,
        )


def test_one_diverged_run_does_not_stop_the_study():
    results = run(
        dataset="synthetic-regression", model="linear", lr=[0.01, 1e4], K=3, n=20, R=2, trials=2
    )
    assert results.runs["status"].tolist() == ["finished", "diverged"] * 2
    assert results.runs["population_risk"].isna().tolist() == [False, True] * 2
    assert "2 of 4 runs diverged" in results.headline()["cautions"][0]
    assert results.report().exists()


def test_a_regression_that_explodes_has_diverged_although_it_is_finite():
    with pytest.raises(RunError, match="Every run diverged: its training risk grew"):
        run(dataset="synthetic-regression", model="linear", lr=1.3, R=2, trials=3)


class PredictsNaN(AddMean):
    def predict(self, models, x):
        return np.full((len(models), len(x), 2), np.nan)


def test_a_classifier_that_predicts_nan_has_diverged():
    with pytest.raises(RunError, match=r"Every run diverged: its risk .* is not finite"):
        run(model=PredictsNaN, classes="1,6", n=20, R=1)


def test_flowers_evaluate_fn_is_called_and_a_train_config_is_refused():
    def first_weight(_, arrays):
        return MetricRecord({"w": float(arrays["models"].numpy()[0, 0])})

    result, _ = toy(TWO, R=2, start={"evaluate_fn": first_weight})
    assert [record["w"] for record in result.evaluate_metrics_serverapp.values()] == [2.5, 5]
    with pytest.raises(InputError, match="sends no train_config"):
        toy(TWO, start={"train_config": ConfigRecord({"lr": 1})})


@pytest.mark.parametrize(
    "slicer",
    [
        lambda rows, part, parts: np.arange(rows),
        lambda rows, part, parts: np.arange(rows // parts),
        lambda rows, part, parts: np.arange(part, rows, parts),
    ],
    ids=["all rows", "always the first shard", "the right count of other rows"],
)
def test_a_broken_shard_slicer_stops_the_run(monkeypatch, slicer):
    monkeypatch.setattr(row_sets, "shard_positions", slicer)
    with pytest.raises(RunError, match="broke the shard limit"):
        small()
    assert fedgen_flwr.load().status == "failed"


def test_a_reply_that_lacks_a_measurement_is_never_used(monkeypatch):
    monkeypatch.setattr("clients.round.measure", lambda *_: None)
    with pytest.raises(RunError, match="no sums for risk"):
        small()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda sums: sums[1:], "array of shape"), (lambda sums: sums * np.nan, "not finite")],
)
def test_a_malformed_reply_is_never_used(monkeypatch, spoil, message):
    train = node.play_round

    def spoilt(*arguments):
        reply = train(*arguments)
        reply.sums[0]["model"]["sum"] = spoil(reply.sums[0]["model"]["sum"])
        return reply

    monkeypatch.setattr(node, "play_round", spoilt)
    with pytest.raises(RunError, match=message):
        small()


class Shuffling(LocalGrid):
    def get_node_ids(self):
        return random.sample(nodes := list(super().get_node_ids()), len(nodes))

    def pull_messages(self, message_ids):
        return random.sample(replies := list(super().pull_messages(message_ids)), len(replies))


def test_the_order_of_nodes_and_replies_changes_nothing():
    shuffled = on_grid(Shuffling.simulating(client_app.app, 3), **SMALL, update_noise=0.1)
    np.testing.assert_array_equal(models(shuffled), models(small(nodes=3, update_noise=0.1)))


def test_a_stack_takes_one_exchange_for_each_round_and_one_more():
    single, many = small(R=15), small(R=[1, 5, 15], trials=20, features=100)
    assert single.summary["exchanges"] == many.summary["exchanges"] == 2 + 16  # two are the set-up


def test_memory_levels_off_over_50_rounds_of_200_clients(monkeypatch):
    used, on_round = [], recorder.RecordedStudy.on_round

    def measure(*arguments):
        on_round(*arguments)
        used.append(tracemalloc.get_traced_memory()[0])

    monkeypatch.setattr(recorder.RecordedStudy, "on_round", measure)
    small(K=200, n=5, R=1, features=2000, nodes=1)
    used.clear()
    tracemalloc.start()
    try:
        small(K=200, n=5, R=5, passes=10, features=2000, nodes=1, evaluate_every=5)
    finally:
        tracemalloc.stop()
    assert used[49] - used[9] < 1e6  # one round's models alone are 3.2e6


class Counting(fedgen_flwr.Algorithm):
    """Moves the model by the mean label, and sends no model."""

    trains, sends_model = False, False

    def finish(self, job, trained):
        return fedgen_flwr.Update(None, send={"mean": job.shard.y.mean() + trained[:1]})

    def update(self, state, round):
        return round.mean + round.means["mean"], state


class CountingWithModels(Counting):
    sends_model = True


@pytest.mark.parametrize("secure_sums", [False, True])
def test_an_algorithm_that_sends_no_model_equals_one_that_sends_it_back(secure_sums):
    found, wanted = (
        small(strategy=one, secure_sums=secure_sums) for one in (Counting, CountingWithModels)
    )
    assert np.abs(models(wanted)).min() > 1
    np.testing.assert_allclose(models(found), models(wanted), rtol=1e-6)
    assert found.runs["bytes_sent"][0] == wanted.runs["bytes_sent"][0]


def test_an_algorithm_that_sends_no_model_may_neither_train_nor_return_one():
    class Returning(Counting):
        def finish(self, job, trained):
            return fedgen_flwr.Update(trained)

    for strategy in (Returning, type("Training", (Counting,), {"trains": True})):
        with pytest.raises(fedgen_flwr.InputError, match="sends_model"):
            small(strategy=strategy)
