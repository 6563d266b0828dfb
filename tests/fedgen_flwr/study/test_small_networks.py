"""Whole studies of `mlp`: stacked, forked and drawn, against the same study done plainly."""

import multiprocessing
import os
import sys

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from torch import nn

import fedgen_flwr
from clients.learners.neural.stacked import StackTrainer
from fedgen_flwr import InputError, RunError
from tests.support import models, run

TINY = {"model": "mlp", "hidden": "12-8", "K": 4, "n": 30, "R": 3, "epochs": 2}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="nodes are forked only on Linux")


def test_trials_and_step_sizes_train_in_one_stack_and_equal_the_plain_step(monkeypatch):
    sizes, train = [], StackTrainer.trained
    monkeypatch.setattr(
        StackTrainer, "trained", lambda self, jobs: sizes.append(len(jobs)) or train(self, jobs)
    )
    keys = TINY | {"lr": [0.02, 0.1], "proximal": [0, 0.5], "trials": 3, "momentum": 0.5}
    fused, plain = run(**keys, nodes=1), run(**keys, nodes=1, trainer="plain")
    assert sizes.count(4 * 2 * 2 * 3) == TINY["R"]
    np.testing.assert_allclose(models(fused), models(plain), atol=1e-4)
    np.testing.assert_allclose(fused.runs["population_loss"], plain.runs["population_loss"], 1e-4)
    assert (fused.summary["trainer"], plain.summary["trainer"]) == ("fused", "plain")


class Spy(nn.Linear):
    """Leaves a file for each process that it trains in, and ends a fork if told to."""

    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        if self.training and multiprocessing.current_process().name.startswith("ForkProcess"):
            if not (folder := os.environ["SPY"]):
                os._exit(9)
            open(f"{folder}/{os.getpid()}", "w").close()  # noqa: PTH123
        return super().forward(x.flatten(1))


@on_linux
def test_nodes_in_forks_give_the_models_of_one_node_and_end_with_the_study(tmp_path, monkeypatch):
    monkeypatch.setenv("SPY", str(folder := tmp_path / "spy"))
    folder.mkdir()
    keys = {"model": Spy, "K": 4, "n": 30, "R": 3, "trainer": "plain"}
    np.testing.assert_allclose(
        models(run(**keys, nodes=2)), models(run(**keys, nodes=1)), atol=1e-6
    )
    assert len(list(folder.iterdir())) == 2
    assert not multiprocessing.active_children()


@on_linux
def test_a_fork_that_dies_stops_the_study_with_a_remedy_that_works(monkeypatch):
    monkeypatch.setenv("SPY", "")
    with pytest.raises(RunError, match="--nodes 1"):
        run(model=Spy, K=4, n=30, R=3, trainer="plain", nodes=2)
    assert fedgen_flwr.resume(nodes=1, progress=False).status == "finished"


def test_the_defaults_learn_classes_and_a_label_in_large_units():
    assert run(model="mlp").runs["population_risk"].item() < 0.15
    x, y = load_diabetes(return_X_y=True, as_frame=True)
    results = run(dataset=(x, 1000 * y), model="mlp", classes="none", K=3)
    (risk, guess) = results.runs.loc[0, ["population_risk", "guess_risk"]]
    assert risk < 0.8 * guess
    assert np.mean((results.estimator().predict(x) - 1000 * y) ** 2) < 0.8 * guess


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "mlp", "hidden": "200x200"}, "joined by hyphens"),
        ({"hidden": "32"}, "it needs model=mlp"),
        ({"trainer": "fused"}, "model=svm does not use it"),
    ],
)
def test_slips_with_the_networks_keys_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**keys)
