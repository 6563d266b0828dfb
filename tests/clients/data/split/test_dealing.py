import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clients.data import caches
from clients.data.dataset import Dataset, Labels
from clients.data.split import dealing, row_sets
from clients.data.split.partitioners import split_rows
from clients.data.split.pool import Pool
from clients.data.split.synthetic import unit_noise
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError
from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Run, dealt_names
from clients.protocol.seeds import step_batches


def pool_of(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    return Pool(
        Dataset(np.zeros((len(labels), 2), np.float32), Labels.of(labels), scaling=Scaling()), "all"
    )


def all_rows(pool, deal, trial=0, known=None):
    rows_of = dealing.deal_rows(pool, deal, trial, known)
    return [rows_of(name, deal.n) for name in dealt_names(deal.K)] + [
        rows_of(name, 0) for name in dealt_names(deal.unseen, unseen=True)
    ]


@given(st.integers(1, 200), st.data())
def test_shards_are_disjoint_complete_and_within_one_row_in_size(rows, data):
    parts = data.draw(st.integers(1, rows))
    cut = [row_sets.shard_positions(rows, part, parts) for part in range(parts)]
    assert np.concatenate(cut).tolist() == list(range(rows))
    assert max(map(len, cut)) - min(map(len, cut)) <= 1


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 12))
def test_the_batches_of_the_steps_schedule_do_not_depend_on_the_rounds(rows, size, parts):
    run = Run(Task((1,), 2), Training(batch_size=size, steps=12), Partition())
    cut = [row_sets.step_positions(run, "a", rows, part, parts) for part in range(parts)]
    pieced = [positions[batch].tolist() for positions, batches, _ in cut for batch in batches]
    assert pieced == [batch.tolist() for batch in step_batches(run, "a", rows, 0, 12)]
    for seen in range(1, parts + 1):
        trained = sorted({row for positions, _, _ in cut[:seen] for row in positions})
        assert (
            np.arange(rows)[row_sets._seen_positions(run, "a", rows, seen, parts)].tolist()
            == trained
        )


@given(
    st.sampled_from(["iid", "dirichlet"]), st.integers(0, 50), st.integers(1, 6), st.integers(0, 3)
)
def test_no_row_is_dealt_twice_and_sizes_are_as_asked(partition, trial, K, unseen):
    hands = all_rows(
        pool_of([900, 600, 1500]), Partition(partition=partition, K=K, n=30, unseen=unseen), trial
    )
    rows = np.concatenate([part for hand in hands for part in hand])
    assert len(np.unique(rows)) == len(rows)
    assert [len(hand.train) for hand in hands] == [30] * K + [0] * unseen
    assert all(len(hand.held) for hand in hands)


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_unseen_clients_and_training_rows_do_not_depend_on_K(partition):
    few, many = (
        all_rows(pool_of([2000, 2000]), Partition(partition=partition, K=K, n=20, unseen=2))
        for K in (2, 9)
    )
    assert [hand.held.tolist() for hand in few[-2:]] == [hand.held.tolist() for hand in many[-2:]]
    assert [hand.train.tolist() for hand in few[:2]] == [hand.train.tolist() for hand in many[:2]]


def test_a_dirichlet_client_holds_out_its_own_mix_whose_spread_follows_alpha():
    pool, deal = (
        pool_of([20_000, 20_000]),
        Partition(partition="dirichlet", K=150, n=100, alpha=0.5),
    )
    train, held = np.array(
        [[pool.y[part].mean() for part in hand[:2]] for hand in all_rows(pool, deal)]
    ).T
    assert np.corrcoef(train, held)[0, 1] > 0.97
    assert train.std() == pytest.approx(stats.beta(0.5, 0.5).std(), abs=0.03)


def test_a_dirichlet_split_that_runs_out_of_a_class_is_refused():
    with pytest.raises(InputError, match="runs out of class '1'"):
        all_rows(pool_of([5000, 20]), Partition(partition="dirichlet", K=10, n=100))


def test_no_late_trial_runs_out_of_a_class_where_the_first_did_not():
    pool, deal = pool_of([300] * 5), Partition(partition="dirichlet", K=6, n=100, alpha=0.1)
    assert 5 < sum(dealing.was_redrawn(pool, deal, trial, None) for trial in range(60)) < 55
    for trial in range(60):
        rows = np.concatenate([part for hand in all_rows(pool, deal, trial) for part in hand])
        assert len(np.unique(rows)) == len(rows) > 600


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_rows_that_the_first_model_knows_are_never_held_out(partition):
    known = np.arange(3000) % 3 == 0
    hands = all_rows(
        pool_of([1500, 1500]), Partition(partition=partition, K=3, n=40, unseen=2), known=known
    )
    assert not known[np.concatenate([hand.held for hand in hands])].any()


def test_a_fifth_of_the_clients_get_noise_of_the_asked_size_on_all_their_rows():
    pool, deal = pool_of([3000, 3000]), Partition(K=10, n=100, noisy_clients=0.2)
    rows = dealing.with_noisy_copies(pool.rows(pool.schema), Scaling((0.0,), (5.0,)), 0, 0.2)
    rows_of = dealing.with_noise(dealing.deal_rows(pool, deal, 0), 6000, deal, 0)
    spreads = np.array(
        [[rows.x[part].std() for part in rows_of(name, 100)[:2]] for name in dealt_names(10)]
    )
    assert (spreads == 0).all(axis=1).sum() == 8
    np.testing.assert_allclose(spreads[spreads > 0], 1, atol=0.15)


def test_separate_processes_deal_the_same_hands():
    script = (
        "from tests.clients.data.split.test_dealing import *;"
        "print([h.train.tolist() + h.held.tolist() for h in all_rows(pool_of([300, 300]), "
        "Partition(partition='dirichlet', K=3, n=9))])"
    )
    hands = all_rows(pool_of([300, 300]), Partition(partition="dirichlet", K=3, n=9))
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str([hand.train.tolist() + hand.held.tolist() for hand in hands])


@pytest.mark.parametrize(
    ("tail", "kurtosis"), [("gaussian", 0), ("exponential", 3), ("weibull", 67)]
)
def test_label_noise_has_unit_variance_and_its_tail(tail, kurtosis):
    noise = unit_noise(np.random.default_rng(0), tail, 2_000_000)
    assert noise.var() == pytest.approx(1, abs=0.03)
    assert stats.kurtosis(noise) == pytest.approx(kurtosis, rel=0.25, abs=0.05)


def test_concurrent_workers_decode_once_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDGEN_CACHE_DIR", str(tmp_path))
    calls = []

    def decode():
        calls.append(1)
        return replace(pool_of([50_000, 50_000]).dataset, fingerprint="abc")

    with ThreadPoolExecutor(6) as workers:
        loaded = list(workers.map(lambda _: caches.cached("key", decode), range(6)))
    assert len(calls) == 1
    assert {dataset.digest() for dataset in loaded} == {loaded[0].digest()}
    next(tmp_path.glob("*.rows")).write_bytes(b"cut short")
    assert caches.cached("key", decode).digest() == loaded[0].digest()


def test_a_division_of_all_rows_has_the_reserved_slice_only_if_that_trains():
    dataset = Dataset(np.zeros((200, 2)), Labels.of(np.arange(200) % 2), fingerprint="one table")
    for trains_on_slice in (True, False):
        pool = Pool(dataset, "all", trains_on_slice=trains_on_slice)
        parts = split_rows(pool, Partition(partition="unequal", K=3), 0)
        assert sorted(np.concatenate([*parts.values()])) == list(pool.train)
