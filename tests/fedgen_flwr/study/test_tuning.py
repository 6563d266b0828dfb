import math

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from fedgen_flwr import InputError
from tests.fedgen_flwr.study.test_resume import assert_same, interrupt_after
from tests.support import HOSPITALS, command, patients, run

GRID = {"model": "logistic", "K": 4, "R": 24, "epochs": 2, "lr": [1e-5, 1e-4, 1e-3, 0.03, 0.1]}


@pytest.mark.slow
def test_picking_on_the_reported_rows_would_flatter_random_labels_and_tuning_does_not():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(1000, 30)), rng.integers(2, size=1000)
    keys = {"model": "logistic", "solver": "sgd", "K": 2, "n": 400, "R": 1, "epochs": 1}
    keys |= {"lr": [0.3, 1, 3, 10, 30], "batch_size": [1, 2, 3, 4], "trials": 25}
    flattered = run(dataset=data, **keys).runs.groupby("trial")["population_risk"].min()
    tuned = run(dataset=data, tune="lr,batch-size", **keys)
    assert flattered.mean() < 0.45
    assert tuned.runs["validation_risk"].mean() < 0.45
    assert tuned.runs["population_risk"].mean() == pytest.approx(0.5, abs=0.04)


def test_the_runs_are_the_candidates_with_the_lowest_validation_risk():
    results = run(**GRID, strategy="fedavg,scaffold", tune="lr", trials=3)
    table = pd.read_csv(results.path / "candidates.csv")
    finalists = table[table["status"] == "finished"]
    best = finalists.loc[finalists.groupby(["trial", "strategy"])["validation_risk"].idxmin()]
    assert list(pd.read_csv(results.path / "runs.csv")["run"]) == list(best["run"])
    assert list(table["run"][table["picked"]]) == list(best["run"])
    assert (len(table), results.summary["runs_finished"], len(results.means())) == (30, 6, 2)
    for name in ("rounds", "certificates", "clients"):
        assert set(getattr(results, name)["run"]) == set(best["run"])


def test_the_first_method_is_the_reference_whatever_is_picked():
    keys = GRID | {"R": 4, "lr": [0.001, 0.1], "mu": 100, "trials": 2}
    results = run(**keys, strategy="fedavg,fedprox", tune="lr")
    assert list(results.runs["strategy"][:2]) == ["fedprox", "fedavg"]  # in the order of their lr
    assert list(results.methods()["strategy"]) == ["fedavg", "fedprox"]


def test_the_worse_half_is_given_up_early_and_the_rest_train_as_they_would_alone():
    results = run(**GRID, tune="lr")
    assert sorted(results.candidates["round"]) == [3, 3, 6, 24, 24]
    assert set(results.candidates.query("status == 'finished'")["lr"]) == {0.03, 0.1}
    alone = run(**GRID | {"lr": results.runs["lr"][0]})
    np.testing.assert_array_equal(results.model().parameters, alone.model().parameters)
    assert results.runs["held_out_rows"][0] == pytest.approx(
        alone.runs["held_out_rows"][0] / 2, abs=4
    )


def test_the_picks_depend_on_neither_memory_nor_an_interruption(monkeypatch):
    keys = GRID | {"tune": "lr", "trials": 2, "nodes": 1}
    whole = run(**keys)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 30)
        with pytest.raises(KeyboardInterrupt):
            run(**keys, memory=0.001)
    assert len(fedgen_flwr.load().runs) == 1
    resumed = fedgen_flwr.resume(progress=False)
    assert_same(resumed, whole)
    pd.testing.assert_frame_equal(resumed.candidates, whole.candidates)


def test_a_pick_at_the_edge_of_the_grid_is_shown():
    def edge(lrs):
        words = ["model=logistic", "K=4", "R=2", "epochs=1", "report=false", "tune=lr"]
        return "at the highest value" in command("run", *words, f"lr={lrs}").out

    assert edge("1e-5,1e-4,0.1")
    assert not edge("1e-5,0.1,10000")


def test_the_rounds_can_be_tuned():
    results = run(model="logistic", schedule="epochs", lr=0.01, R=[1, 2, 30], tune="R", report=True)
    assert list(results.runs["rounds"]) == [30]
    assert set(results.candidates["status"]) == {"finished"}
    assert results.summary["headline"]["model"]["setting"] == {"R": 30}


def test_each_left_out_site_and_each_baseline_has_its_own_pick():
    keys = HOSPITALS | {"dataset": patients(), "features": 0, "lr": [1e-3, 0.1], "tune": "lr"}
    each = run(**keys, unseen="each", trials=2)
    assert len(each.runs.groupby(["trial", "left_out"])) == len(each.runs) == 6
    beside = run(**keys)
    assert list(beside.baselines["baseline"]) == ["alone"] * 3 + ["pooled"] * 3
    assert beside.candidates["picked"].sum() == 5


def test_only_the_bounds_from_training_rows_pay_for_the_candidates():
    keys = {"K": 4, "R": 2, "features": 0}
    tuned = run(**keys, lr=[0.001, 0.01, 0.1], tune="lr")
    alone = run(**keys, lr=tuned.runs["lr"][0])
    ours, plain = (r.certificates.set_index("name")["complexity"] for r in (tuned, alone))
    assert (ours - plain)["pac-bayes-linear"] == pytest.approx(math.log(3))
    assert ours["holdout"] == 0
    assert tuned.model().card.picked_from == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tune": "lr"}, "several values of lr"),
        ({"tune": "K", "K": [2, 3]}, "Sweep K without tuning"),
        ({"tune": "R", "R": [2, 3], "shard_size": 5}, "Sweep R without tuning"),
        ({"tune": "R", "R": [2, 3], "repeats": 2}, "Tune first"),
    ],
)
def test_what_cannot_be_tuned_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**keys)
