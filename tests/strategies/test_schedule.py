import numpy as np
import pytest

from clients import node
from clients.protocol.codec import pack
from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Plugin, Run
from strategies.schedule import Plan
from tests.support import run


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

    def watched(workspace, request):
        if not request.scored.any():
            sizes[request.runs[0].deal.K] = len(pack(request))
        return play(workspace, request)

    monkeypatch.setattr(node, "play_round", watched)
    for K in (10, 800):
        run(K=K, n=1, features=0, schedule="epochs", per_round=3, R=2, evaluate_every=0, nodes=1)
    assert sizes[800] < sizes[10] + 20
