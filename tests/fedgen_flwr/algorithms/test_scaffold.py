"""The example of SCAFFOLD, against a plain version from the paper."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import fedgen_flwr
from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.hinge import shuffled_epochs
from clients.learners.registry import encoder_of, make_learner
from clients.protocol.run import Plugin, Run
from clients.protocol.seeds import Purpose, batch_seed, stream
from examples.scaffold import Scaffold
from fedgen_flwr import Job, Round, Shard
from strategies.schedule import Plan
from tests import plugins, reference
from tests.support import HOSPITALS, models, patients, run, small

LR, R = 0.05, 6
KEYS = {**HOSPITALS, "R": R, "per_round": 2, "weights": "size", "epochs": 2, "batch_size": 8}
KEYS |= {"lr": LR, "weight_decay": 0, "strategy": Scaffold, "global_lr": 0.7, "baselines": False}


def test_its_hooks_equal_the_paper_in_double_precision():
    rng, weights = np.random.default_rng(0), {"a": 1.0, "b": 2.0, "c": 5.0}
    targets = {name: rng.normal(size=3) for name in weights}
    rounds = [dict.fromkeys(pair, range(4)) for pair in ("ab", "bc", "ca", "ab", "c")]

    def gradient(y, client, _):
        return (y - targets[client]) * [1, 2, 3]

    algorithm, model, states = Scaffold(0.7), np.ones(3), {}
    state = algorithm.init(model)
    for number, clients in enumerate(rounds, 1):
        updates = []
        for name in clients:
            job = Job(model.copy(), None, 0, 0, lr=LR, step_count=4, start=model)
            job.received, job.state = algorithm.broadcast(state), states.get(name, {})
            algorithm.prepare(job)
            for _ in range(4):
                job.model -= LR * (gradient(job.model, name, 0) + job.gradient_offset)
            updates.append(algorithm.finish(job, job.model))
            states[name] = updates[-1].state
        total = sum(weights[name] for name in clients)
        shares = np.array([weights[name] / total for name in clients])
        mean, sent = shares @ [u.model for u in updates], shares @ [u.send["c"] for u in updates]
        round_ = Round(number, model, mean, shares, None, None, {"c": sent}, total / 8)
        model, state = algorithm.update(state, round_)
    expected = reference.scaffold(np.ones(3), rounds, gradient, weights, LR, 0.7)
    np.testing.assert_allclose(model, expected, atol=1e-12)


def hinge(model, x, y, task):
    x, signs = np.column_stack([x, np.ones(len(x))]), 2.0 * y - 1
    return -(signs * (signs * (x @ model) <= 1)) @ x / len(x)


def squares(model, x, y, task):
    x = np.column_stack([x, np.ones(len(x))])
    y = (y - task.label_scaling.mean[0]) / task.label_scaling.deviation[0]
    return (x @ model - y) @ x / len(x)


def cross_entropy(model, x, y, task):
    module = plugins.smooth_perceptron(task).double()
    torch.nn.utils.vector_to_parameters(torch.tensor(model), module.parameters())
    x = np.nan_to_num((x - np.array(task.scaling.mean)) / task.scaling.deviation)
    torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
    return torch.cat([parameter.grad.ravel() for parameter in module.parameters()]).numpy()


@pytest.mark.parametrize(
    ("gradient", "keys"),
    [
        (hinge, {"features": 600, "anneal": 1, "epochs": 4}),
        (hinge, {"features": 0, "anneal": 1}),
        (squares, {"model": "linear", "label_column": "age", "anneal": 1}),
        (cross_entropy, {"model": plugins.smooth_perceptron}),
    ],
    ids=["the dual SVM", "the primal SVM", "linear", "a network"],
)
def test_a_whole_run_with_sampled_clients_equals_the_paper(gradient, keys):
    results = run(dataset=patients(), **KEYS | keys)
    card = results.model().card
    dealt, training = card.trained_on[0], card.training
    pool, learner = (
        Pool(sources.load(card.data), card.data.classes),
        make_learner(card.task, training),
    )
    table, rows_of = pool.rows(card.schema), deal_rows(pool, dealt.deal, 0)
    x = encoder_of(learner, card.task)(table.x).astype(float)
    spec = Run(card.task, training, dealt.deal, rounds=R)
    plan = Plan(spec, Plugin("", ""), dealt.clients, dealt.rows, R, per_round=2)

    def batches(name, n, shard, shards, round_):
        rows = rows_of(name, n).train[n * shard // shards : n * (shard + 1) // shards]
        seed = batch_seed(spec, name, round_)
        if gradient is hinge:
            order, stops = shuffled_epochs(seed, len(rows), training.epochs, 8)
            return np.split(rows[order], stops[:-1])
        return [rows[b] for b in Job(None, Shard(rows, rows), seed, n).batches(training.epochs, 8)]

    rounds = []
    for round_ in range(1, R + 1):
        schedule = zip(dealt.clients, dealt.rows, *plan.shards_in(round_)[:2], strict=True)
        rounds.append({c: batches(c, n, at, of, round_) for c, n, of, at in schedule if at >= 0})
    expected = reference.scaffold(
        learner.initial(stream(0, Purpose.START)),
        rounds,
        lambda model, _, rows: gradient(model, x[rows], table.y[rows], card.task),
        dict(zip(dealt.clients, dealt.rows, strict=True)),
        LR,
        0.7,
    )
    np.testing.assert_allclose(models(results)[0], expected, atol=1e-5)
    assert results.runs["bytes_sent"][0] == R * 2 * 4 * len(expected) * 4  # twice FedAvg's


def test_the_svm_reads_its_shards_in_place(monkeypatch):
    monkeypatch.setattr("clients.learners.base._ShardInPlace.x", None)
    assert small(strategy=Scaffold).status == "finished"


@pytest.mark.slow
def test_a_killed_study_resumes_with_its_clients_states(out):
    keys = {"strategy": "examples.scaffold:Scaffold", "K": 6, "R": 50, "passes": 6, "features": 600}
    keys |= {"per_round": 2, "evaluate_every": 0, "report": False, "nodes": 1}
    script = (
        "import fedgen_flwr; from fedgen_flwr.study import recorder;"
        f"recorder.CHECKPOINT_SECONDS = 0; fedgen_flwr.run(name='killed', **{keys})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        while not (out / "killed/checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert fedgen_flwr.load("killed").status == "interrupted"
    resumed, whole = fedgen_flwr.resume("killed", nodes=1, progress=False), run(**keys)
    assert resumed.summary["exchanges"] < whole.summary["exchanges"]
    np.testing.assert_array_equal(models(resumed), models(whole))
