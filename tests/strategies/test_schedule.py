import numpy as np
import pytest

from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Plugin, Run
from strategies.schedule import Plan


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
