"""Private training: its steps against plain PyTorch, and an audit through the whole pipeline."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy import stats
from torch import nn
from torch.nn import functional

from clients.learners.registry import make_learner
from clients.privacy import private_sgd
from clients.protocol.accounting import mu_for
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training
from clients.protocol.run import Noise
from experiments.benchmarks.tables import trials_of
from tests.support import dictionary_of, run


def normalised(task):
    """No plain stack, so each row goes through it alone."""
    layers = nn.Linear(task.inputs, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, task.classes or 1)
    return nn.Sequential(*layers)


FAMILIES = {
    "svm": {"model": "svm", "features": 0},
    "logistic": {"model": "logistic"},
    "linear": {"model": "linear"},
    "mlp": {"model": "mlp", "hidden": "4"},
    "any module": {"model": f"{__name__}:normalised"},
}


def loss_of(family, learner, flat, x, y):
    if learner.layout.tensors:
        module = learner.module_of(flat.detach().numpy())[0]
        pieces = flat.split([math.prod(t.shape) for t in learner.layout.tensors])
        named = {
            t.names[0]: p.view(t.shape) for t, p in zip(learner.layout.tensors, pieces, strict=True)
        }
        return functional.cross_entropy(torch.func.functional_call(module, named, (x,)), y)
    outputs = x @ flat[: learner.layout.weights].view(-1, 5).T + flat[learner.layout.weights :]
    if family == "svm":
        return (1 - (2 * functional.one_hot(y, 3) - 1) * outputs).relu().sum(1).mean()
    if family == "linear":
        return functional.mse_loss(outputs[:, 0], y.float()) / 2
    return functional.cross_entropy(outputs, y)


@pytest.mark.parametrize("sizes", [[1] * 9, [4, 1, 2, 2]], ids=["rows", "groups"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_mean_of_the_clipped_gradients_and_the_noise(family, sizes):
    rng, classes = np.random.default_rng(0), 3 * (family != "linear")
    training = Training(**FAMILIES[family], batch_size=9, intercept=True)
    learner = make_learner(Task((5,), classes), training)
    x = (rng.normal(size=(9, 5)) * rng.choice([0.1, 3], (9, 1))).astype(np.float32)
    y = rng.integers(3, size=9) if classes else rng.normal(size=9)
    start = rng.normal(size=learner.layout.size).astype(np.float32)
    gradients = []
    for rows in np.split(np.arange(9), np.cumsum(sizes)[:-1]):
        flat = torch.tensor(start, requires_grad=True)
        loss_of(family, learner, flat, torch.tensor(x[rows]), torch.tensor(y[rows])).backward()
        gradients.append(flat.grad.numpy())
    clip = float(np.median(lengths := np.linalg.norm(gradients, axis=1)))
    total = (1 / np.maximum(lengths / clip, 1)) @ gradients
    total += 0.7 * clip * private_sgd.secret_normals(bytes(32), 0, len(start))

    shard = private_sgd.PrivateShard(Shard(x, y), np.array(sizes), Noise(clip, 0.7), bytes(32))
    trained = private_sgd.train(learner, Job(start, shard.rows, 0, 9, lr=0.5), shard, training)
    assert trained == pytest.approx(start - 0.5 * total / len(sizes), abs=1e-4)


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e30, 1e18, 1e-30])
def test_no_row_adds_more_than_the_clipping_length(wild):
    for slope, value in ((wild, 1.0), (1.0, wild), (1 / wild, wild), (wild, wild)):
        with np.errstate(all="ignore"):
            total = private_sgd.clipped_sum([(np.full((1, 2), slope), np.full((1, 3), value))], 0.5)
        assert np.linalg.norm(total) <= 1 + 1e-6


def test_the_noise_is_normal_and_no_two_steps_or_keys_share_any():
    draws = [private_sgd.secret_normals(bytes([k] * 32), s, 5000) for k in (0, 1) for s in (0, 1)]
    assert len(np.unique(draws)) == 20_000
    assert stats.kstest(np.ravel(draws), "norm").pvalue > 0.01


def audited_mu(family, monkeypatch, runs, **keys):
    """Measure by how many deviations one far-off training row moves the model.

    Steps are so small that its gradient hardly turns, and so all its steps add up. It is in every
    step, since the noise of steps without it would hide it further.
    """
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=40), "b": rng.normal(size=40), "y": [0, 1] * 20})
    keys = FAMILIES[family] | {"K": 1, "n": 12, "epochs": 2, "batch_size": 12, "R": 1} | keys
    keys |= {"epsilon": 4, "row_clip": 0.001, "lr": 0.1, "weight_decay": 0, "metrics": ""}
    keys |= {"certificates": False, "evaluate_every": 0, "nodes": 1}
    keys["dictionary"] = dictionary_of(table, model=keys.get("model", "svm"))
    first = run(dataset=table, **keys)
    row = next(trials_of(first)).train[0]
    table.loc[row, ["a", "b"]] = 20.0
    table.loc[row, "y"] = int(float(first.estimator().predict(table.loc[[row]])[0]) < 0.5)  # wrong
    learner = type(make_learner(first.card(0).task, first.card(0).training))
    gradients = learner.row_gradients

    def without_the_row(self, model, x, y, seed):
        return [(a * (x[:, :1] < 10), b) for a, b in gradients(self, model, x, y, seed)]

    found = []
    for world in (gradients, without_the_row):
        with monkeypatch.context() as patch:
            patch.setattr(learner, "row_gradients", world)
            results = run(dataset=table, repeats=runs, init=str(first.path), **keys)
        parts = sorted((results.path / "parts").glob("0*.safetensors"))
        found.append(np.concatenate([load_file(part)["models"] for part in parts]).astype(float))
    return np.sqrt(max(distance_squared(*found), 0)) / mu_for(4, 1e-5)


def distance_squared(present, absent):
    """Estimate μ² without bias, where every parameter has the same noise."""
    shift, variance = present.mean(axis=0) - absent.mean(axis=0), absent.var(axis=0, ddof=1).mean()
    return shift @ shift / variance - 2 * len(shift) / len(absent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [*((family, {}) for family in FAMILIES if family != "any module"),
     ("any module", {"epochs": 1}),
     ("logistic", {"schedule": "epochs", "R": 3}), ("logistic", {"passes": 3, "epochs": 1})],
    ids=str,
)  # fmt: skip
def test_the_audit_measures_the_claimed_mu(family, keys, monkeypatch):
    share = audited_mu(family, monkeypatch, 1000, **keys)
    print(f"measured μ over claimed μ: {share:.3f}")
    assert share == pytest.approx(1, abs=0.2)  # four standard errors


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["half the noise", "no clipping"])
def test_the_audit_notices(fault, monkeypatch):
    normals = private_sgd.secret_normals
    if fault == "half the noise":
        monkeypatch.setattr(private_sgd, "secret_normals", lambda *given: normals(*given) / 2)
    else:

        def unclipped(gradients, clip):
            return np.concatenate([(a.T @ b).ravel() for a, b in gradients]) / clip

        monkeypatch.setattr(private_sgd, "clipped_sum", unclipped)
    share = audited_mu("logistic", monkeypatch, 300)
    print(f"measured μ over claimed μ: {share:.3f}")
    assert share > 1.5
