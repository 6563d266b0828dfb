import numpy as np
import pandas as pd
import pytest

from clients import node, workspace
from clients.protocol.codec import pack
from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Plugin, Run
from fedgen_flwr.config import evaluation
from strategies import delivery
from strategies.schedule import Plan
from tests.support import models, run


@pytest.mark.parametrize(("K", "per_round", "R"), [(7, 3, 10), (10, 5, 2), (5, 4, 9)])
def test_sampled_clients_come_in_balanced_cycles_and_use_each_shard_once(K, per_round, R):
    plan = Plan(
        Run(Task((1,), 2), Training(), Partition(), rounds=R),
        Plugin("strategy", ""),
        tuple("abcdefghij"[:K]),
        (50,) * K,
        R,
        per_round=per_round,
    )
    parts = np.array([plan.shards_in(round_)[1] for round_ in range(1, R + 1)])
    visits = np.cumsum(parts >= 0, axis=0)
    assert ((parts >= 0).sum(axis=1) == per_round).all()
    assert np.ptp(visits, axis=1).max() <= 1
    for client, shards in enumerate(plan.shards_in(1)[0]):
        assert [part for part in parts[:, client] if part >= 0] == list(range(shards))


@pytest.mark.parametrize("all_rows", [False, True])
def test_the_drawn_clients_have_the_same_schedule_alone_as_among_all(all_rows):
    spec = Run(Task((1,), 2), Training(), Partition(), rounds=14)
    plan = Plan(spec, None, tuple("abcde"), (50,) * 5, 7, all_rows=all_rows, per_round=2)
    for round_ in range(1, 16):
        whole = np.broadcast_arrays(*plan.shards_in(round_), np.zeros(5))[:3]
        alone = np.broadcast_arrays(*plan.shards_in(round_, only_drawn=True), np.zeros(2))[:3]
        np.testing.assert_array_equal(np.array(whole)[:, plan.drawn_in(round_)], alone)


def test_a_rounds_request_grows_with_the_drawn_clients_and_not_with_K(monkeypatch):
    sizes, play = {}, node.play_round

    def watched(held, request):
        if not request.scored.any():
            sizes[request.runs[0].deal.K] = len(pack(request))
        return play(held, request)

    monkeypatch.setattr(node, "play_round", watched)
    for K in (10, 800):
        run(K=K, n=1, features=0, schedule="epochs", per_round=3, R=2, evaluate_every=0, nodes=1)
    assert sizes[800] < sizes[10] + 20


MANY = {"dataset": "synthetic-regression", "model": "linear", "solver": "sgd", "K": 60, "n": 8}
MANY |= {"schedule": "epochs", "per_round": 4, "R": 5, "unseen": 7, "trials": 2}


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "relay"])
def test_clients_that_are_drawn_on_demand_and_scored_in_turns_give_the_same(strategy, monkeypatch):
    keys = MANY | {"strategy": strategy, "K": [40, 60], "seed": len(strategy)}
    wanted, tables, deal = run(**keys, nodes=1), [], workspace.deal_regression
    monkeypatch.setattr(node, "_INSPECTED_CLIENTS", 5)
    monkeypatch.setattr(delivery, "MOST_CLIENTS", 16)
    monkeypatch.setattr(workspace, "table_bytes", lambda _: 1e12)
    monkeypatch.setattr(
        workspace, "deal_regression", lambda *given: tables.append(given[2]) or deal(*given)
    )
    found = run(**keys, nodes=2)
    assert max(map(len, tables)) < 30
    np.testing.assert_allclose(models(found), models(wanted), atol=1e-6)
    for name in ("runs", "rounds", "clients"):
        ours, theirs = (getattr(one, name).select_dtypes("number") for one in (found, wanted))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-7)


def test_an_evaluated_round_returns_the_models_of_the_drawn_clients_alone(monkeypatch):
    sizes, play = [], node.play_round

    def watched(held, request):
        sizes.append(len(pack(reply := play(held, request))))
        return reply

    monkeypatch.setattr(node, "play_round", watched)
    run(K=400, n=2, strategy="median", schedule="epochs", per_round=3, R=2, nodes=1)
    assert max(sizes) < 20 * 4 * 4000


def test_very_many_clients_are_scored_less_often(monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_SCORED_CLIENTS", 120)
    assert run(**MANY | {"R": 20, "trials": 1}).rounds["round"].tolist() == [10, 20]
