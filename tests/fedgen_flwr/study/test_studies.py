"""Whole studies on the local engine."""

import gc
import threading
import tracemalloc

import numpy as np
import pandas as pd
import psutil
import pytest

import fedgen_flwr
from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.encoders import FourierFeatures
from clients.learners.hinge import shuffled_epochs
from clients.protocol.data import DataSpec
from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Run, dealt_names
from clients.protocol.seeds import batch_seed
from tests import reference
from tests.support import RISKS, SMALL, models, run, small


@pytest.mark.parametrize("relay", [False, True])
def test_a_whole_run_equals_a_plain_federation(relay):
    results = small(n=25, intercept=True, strategy="relay" if relay else "fedavg")
    digits = sources.load(DataSpec("digits"))
    x, signs = (
        FourierFeatures(digits.scaling, 600, 1 / 64, 0)(digits.x),
        np.where(digits.y.codes > 4, 1.0, -1.0),
    )
    rows_of = deal_rows(Pool(digits, "all"), Partition(K=4, n=25), 0)
    hands = {name: rows_of(name, 25) for name in dealt_names(4)}
    w, b = np.zeros(600), 0.0
    for round_, (first, stop) in enumerate([(0, 8), (8, 16), (16, 25)], 1):
        local = []
        for name, own in hands.items():
            seed = batch_seed(Run(Task((1,), 2), Training(), Partition()), name, round_)
            batches = shuffled_epochs(seed, stop - first, 6, 1)[0][:, None]
            start, rows = local[-1][0] if relay and local else w, own.train[first:stop]
            local.append(
                reference.hinge_sgd(
                    start,
                    b,
                    x[rows],
                    signs[rows],
                    batches,
                    lr=0.2,
                    weight_decay=1e-4,
                    intercept=True,
                )
            )
        w, b = (
            local[-1][0] if relay else np.mean([m[0] for m in local], axis=0),
            np.mean([m[1] for m in local]),
        )
        wrong = signs * (x @ w + b) <= 0
        logged = results.rounds.set_index("round").loc[round_]
        assert logged["empirical_risk"] == pytest.approx(
            np.mean([wrong[h.train[:stop]].mean() for h in hands.values()])
        )
        assert logged["population_risk"] == pytest.approx(
            np.mean([wrong[h.held].mean() for h in hands.values()])
        )
        assert logged["bytes_sent"] == round_ * 2 * 4 * 601 * 4
    np.testing.assert_allclose(models(results)[0], [*w, b], atol=1e-5)


def test_the_seed_repeats_a_run_exactly_and_so_does_its_config_file():
    first = small(trials=2, unseen=0.3, lr=[0.1, 0.2])
    np.testing.assert_array_equal(models(run(first.path / "config.toml")), models(first))
    assert not np.array_equal(models(small(seed=1))[0], models(first)[1])
    assert (first.config["gamma"], first.config["unseen"], first.config["partition"]) == (
        1 / 64,
        2,
        "iid",
    )


@pytest.mark.parametrize("strategy", ["fedavg", "relay", "median"])
@pytest.mark.parametrize("trials", [1, 5])
@pytest.mark.slow
def test_the_number_of_nodes_changes_nothing(strategy, trials):
    one, *others = (
        small(K=7, strategy=strategy, intercept=True, trials=trials, nodes=n) for n in (1, 2, 5)
    )
    for other in others:
        np.testing.assert_allclose(models(other), models(one), atol=1e-6)
        np.testing.assert_allclose(other.runs[RISKS], one.runs[RISKS], atol=1e-9)


@pytest.mark.parametrize("memory", [2, 0.001])
@pytest.mark.slow
def test_a_run_in_a_stack_equals_the_same_run_alone(memory):
    extra = {"trials": 2, "noisy_clients": 0.5}
    stack = small(
        K=[2, 4], R=[1, 3, 5], strategy=["fedavg", "relay", "fedadam"], memory=memory, **extra
    )
    assert (len(list(stack.path.glob("parts/*.safetensors"))) > 2) == (memory < 1)
    for K, R, strategy in [(2, 5, "fedavg"), (4, 3, "relay"), (4, 1, "fedadam")]:
        alone = small(K=K, R=R, strategy=strategy, **extra)
        inside = stack.runs.query("K == @K and R == @R and strategy == @strategy")
        np.testing.assert_allclose(
            [stack.model(n).parameters for n in inside["run"]], models(alone), atol=1e-6
        )
        np.testing.assert_allclose(inside[RISKS], alone.runs[RISKS], atol=1e-9)


@pytest.mark.parametrize(
    "keys",
    [
        {"K": 1},
        {"R": 1},
        {"R": 24},
        {"R": 7},
        {"features": 0, "lr": 0.01},
        {"batch_size": 50, "lr": 2, "epochs": 40},
        {"partition": "dirichlet", "alpha": 0.3, "K": 12, "R": 24, "epochs": 2},
        {"n": 0, "radius": 3, "proximal": 0.01},
        {"schedule": "steps", "steps": 150, "epochs": "auto"},
        {"per_round": 2, "R": 8, "passes": 2},
        {"classes": "all", "n": 60},
    ],
    ids=str,
)
@pytest.mark.slow
def test_edge_cases_train_to_better_than_guessing(keys):
    assert small(**{"trials": 3, **keys}).runs["population_risk"].mean() < 0.45


def test_a_held_out_share_sets_n_and_its_config_file_runs_again():
    first = small(n=0, held_out=0.5, features=0)
    assert first.runs["n"][0] == 224
    np.testing.assert_array_equal(models(run(first.path / "config.toml")), models(first))


@pytest.mark.parametrize(
    "keys", [{"dataset": "synthetic-regression", "model": "linear"}, {"features": 30}]
)
def test_the_server_projects_a_noisy_model(keys):
    model = models(run(**keys, K=2, R=2, update_noise=5, radius=0.5))[0]
    assert np.linalg.norm(model) == pytest.approx(0.5)


def test_shard_size_lets_the_data_grow_with_the_rounds():
    runs = small(n="auto", shard_size=5, R=[1, 4]).runs
    assert runs[["n", "train_rows"]].to_numpy().tolist() == [[5, 20], [20, 80]]


def test_the_results_say_when_the_number_of_steps_depends_on_R():
    assert small(R=[1, 3]).headline()["cautions"] == []
    assert "depends on R (18 to 36)" in small(R=[1, 6], batch_size=8).headline()["cautions"][0]


def test_a_degenerate_kernel_is_warned_of_with_a_gamma_that_is_not():
    (warning,) = small(gamma=1).summary["notes"]
    assert "degenerate" in warning
    assert small(gamma=warning.rpartition("gamma=")[2].rstrip(".")).summary["notes"] == []


def test_q_is_the_shrinkage_of_weight_decay_where_the_rows_pull_at_nothing():
    results = small(contraction=True, lr=1e-3, weight_decay=10, radius=0, R=[2, 4], features=4000)
    np.testing.assert_allclose(results.contraction["q_mean"], [0.99**72, 0.99**36], rtol=1e-3)


def test_a_study_that_starts_from_a_model_keeps_its_rows_out_of_the_held_out_ones():
    first = small(K=5, n=200)
    second = small(init=first.path, lr=1e-9, K=1, n=24, trials=3, unseen=2)
    np.testing.assert_allclose(models(second)[0], models(first)[0], atol=1e-6)
    fresh = second.clients.groupby("trial")["held_out_rows"].sum()
    assert ((fresh <= 1797 - 1000) & (fresh >= 1797 - 1000 - 24)).all()
    third = small(init=second.path, K=1)
    assert third.runs["held_out_rows"][0] <= 1797 - 1000
    with pytest.raises(fedgen_flwr.InputError, match="trained with gamma"):
        small(init=first.path, gamma=0.02)


@pytest.mark.slow
def test_thirty_studies_leave_no_worker_behind():
    before = threading.active_count(), psutil.Process().children()
    folders = {small(R=1, features=0, nodes=2).path for _ in range(30)}
    assert len(folders) == 30
    assert (threading.active_count(), psutil.Process().children()) == before


def test_the_folder_has_the_documented_files_and_columns():
    results = run(**SMALL | {"lr": [0.1, 0.2]}, trials=2, unseen=2, report=True)
    runs = pd.read_csv(results.path / "runs.csv")
    assert list(runs)[:5] == ["K", "n", "R", "lr", "trial"]
    pd.testing.assert_frame_equal(
        runs[[*RISKS, "unseen_risk", "participation_gap"]],
        results.runs[[*RISKS, "unseen_risk", "participation_gap"]],
    )
    assert {"round", "bytes_sent", *RISKS} <= set(pd.read_csv(results.path / "rounds.csv"))
    assert {"R", "trial", "name", "value", "confidence", "certifies"} <= set(
        pd.read_csv(results.path / "certificates.csv")
    )
    for name in (
        "config.toml",
        "summary.json",
        "model.safetensors",
        "report.html",
        "figures/risks.pdf",
        "figures/risks.png",
    ):
        assert (results.path / name).stat().st_size


def test_tensorboard_reads_the_risks_back():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = small(tensorboard=True)
    log = EventAccumulator(str(results.path / "tensorboard")).Reload()
    events = log.Scalars("population_risk/K=4,n=24,R=3,run=0")
    assert [event.step for event in events] == [1, 2, 3]
    np.testing.assert_allclose(
        [event.value for event in events], results.rounds["population_risk"], rtol=1e-6
    )


@pytest.mark.slow
def test_a_rounds_messages_are_freed_without_the_garbage_collector():
    def peak(passes):
        tracemalloc.reset_peak()
        run(
            K=2,
            n=4,
            R=1,
            passes=passes,
            features=4000,
            epochs=1,
            trials=40,
            nodes=1,
            evaluate_every=0,
        )
        return tracemalloc.get_traced_memory()[1]

    peak(1)
    gc.disable()
    tracemalloc.start()
    try:
        few, many = peak(2), peak(40)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert many < few + 20e6  # a round's messages take 2 MB
