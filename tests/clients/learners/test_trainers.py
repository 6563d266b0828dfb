"""Every faster trainer against the plain step. These too need only PyTorch, NumPy and pytest."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from clients.learners.neural import captured
from clients.learners.neural.fused import FusedTrainer
from clients.learners.neural.learner import NetworkLearner
from clients.learners.neural.replica import Replica
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, RunError
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training
from tests.clients.learners.test_neural import DEVICES

TASK = Task((6, 6, 1), 3, Scaling((120.0,), (60.0,)))
REGRESSION = replace(TASK, classes=0)


def stack(*middle, outputs=3):
    return lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 8), *middle, nn.Linear(8, outputs))


class Written(nn.Module):
    """A plain stack, as tutorials write one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(36, 8), nn.Linear(8, 3, bias=False)

    def forward(self, x):
        x = functional.relu(self.first(x.view(x.size(0), -1)))
        return functional.log_softmax(self.second(functional.dropout(x, 0.2, self.training)), dim=1)


class Residual(nn.Module):
    def __init__(self, dropout=0.0, outputs=3):
        super().__init__()
        self.first, self.inner = nn.Linear(36, 8), nn.Linear(8, 8)
        self.drop, self.last = nn.Dropout(dropout), nn.Linear(8, outputs)

    def forward(self, x):
        x = self.first(x.flatten(1))
        return self.last(x + self.drop(self.inner(x).tanh()))


def convolutional():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout2d(0.2), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


class Branching(nn.Module):
    """It asks for a tensor's value, which no stack of jobs can answer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(36, 3)

    def forward(self, x):
        outputs = self.layer(x.flatten(1))
        return outputs if outputs.abs().max() < 100 else outputs / 100


class Noisy(Residual):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) * self.training)


def shared():
    inner = nn.Linear(8, 8)
    return stack(nn.Tanh(), inner, nn.Tanh(), inner)()


def frozen():
    module = stack(nn.Tanh())()
    module[1].requires_grad_(False)
    return module


def learner_for(build, trainer="auto", task=TASK, **keys):
    keys = {"batch_size": 4, "epochs": 2, "device": "cpu", **keys}
    return NetworkLearner(build, task, Training("mine", trainer=trainer, **keys))


def jobs_for(learner, sizes=(13, 8, 13, 3, 1), task=TASK, offset=False, **fields):
    """Each job has its own model, rows and step size; the second has none of the `fields`."""
    rng, jobs = np.random.default_rng(0), []
    for seed, rows in enumerate(sizes):
        x = rng.integers(0, 256, (rows, *task.shape), np.uint8)
        y = rng.integers(3, size=rows) if task.classes else rng.standard_normal(rows)
        job = Job(learner.initial(rng), Shard(x, y), seed, rows, lr=0.02 * (1 + seed % 3))
        if seed != 1:
            job = replace(job, **fields)
            if offset:
                job.gradient_offset = 0.1 * rng.standard_normal(learner.layout.weights)
        jobs.append(job)
    return jobs


def assert_equals_plain(build, trainer, keys=None, task=TASK, **fields):
    fast, plain = (learner_for(build, name, task, **keys or {}) for name in (trainer, "plain"))
    jobs = jobs_for(plain, task=task, **fields)
    expected = np.array(list(plain.train(jobs)))
    assert np.abs(expected - [job.model for job in jobs]).max(axis=1).min() > 1e-3
    for _ in range(2):  # nothing of the first time, such as momentum, may be left
        np.testing.assert_allclose(list(fast.train(jobs)), expected, atol=1e-5)
    x = jobs[0].shard.x
    np.testing.assert_allclose(fast.predict(expected, x), plain.predict(expected, x), atol=1e-5)
    assert fast.take_notes() == []
    return fast


OPTIONS = {
    "none": ({}, {}),
    "momentum": ({"momentum": 0.9}, {}),
    "weight decay": ({"weight_decay": 0.1}, {}),
    "proximal": ({}, {"proximal": 0.7}),
    "offset": ({}, {"offset": True}),
    "sharpness": ({}, {"sharpness": 0.1}),
    "augment": ({"augment": True}, {}),
    "the schedule's steps": ({}, {"steps": [np.array([0, 0]), np.array([0])], "first_step": 5}),
    "all": (
        {"momentum": 0.5, "weight_decay": 0.1, "augment": True},
        {"proximal": 0.7, "offset": True, "sharpness": 0.1},
    ),
}
NETWORKS = {
    "fused": stack(nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()),
    "side-by-side": lambda: Residual(dropout=0.3),
    "captured": convolutional,
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("trainer", NETWORKS)
def test_a_trainer_equals_the_plain_step_with_dropout_and_unequal_shards(
    monkeypatch, trainer, option
):
    monkeypatch.setattr(captured, "STEPS_BEFORE_CAPTURE", 1)
    keys, fields = OPTIONS[option]
    assert_equals_plain(NETWORKS[trainer], trainer, keys, **fields)


@pytest.mark.parametrize(
    ("build", "trainer"),
    [
        (stack(nn.ReLU(inplace=True)), "fused"),
        (stack(nn.Sigmoid(), nn.SiLU()), "fused"),
        (stack(nn.GELU(), nn.GELU("tanh")), "fused"),
        (stack(nn.LeakyReLU(0.3), nn.ELU(0.5)), "fused"),
        (Written, "fused"),
        (Residual, "side-by-side"),
        (convolutional, "side-by-side"),
        (stack(nn.BatchNorm1d(8), nn.Tanh()), "side-by-side"),
        (stack(nn.LayerNorm(8), nn.PReLU()), "side-by-side"),
        (shared, "side-by-side"),
        (frozen, "side-by-side"),
        (Branching, "plain"),
        (Noisy, "plain"),
        (lambda: nn.Sequential(nn.Conv2d(1, 2048, 3), nn.Flatten(), nn.Linear(32768, 3)), "plain"),
    ],
)
def test_a_module_gets_the_fastest_trainer_that_is_right_for_it(build, trainer):
    assert assert_equals_plain(build, "auto").trainer == trainer


@pytest.mark.parametrize("build", [stack(nn.Tanh(), outputs=1), lambda: Residual(outputs=1)])
def test_a_regression_is_stacked_too(build):
    assert assert_equals_plain(build, "auto", task=REGRESSION).trainer != "plain"


@pytest.mark.parametrize("sizes", [(5,), (5, 8)])
def test_a_job_of_a_stack_that_has_no_steps_keeps_its_model(sizes):
    learner = learner_for(stack(nn.ReLU()))
    jobs = jobs_for(learner, sizes, steps=[])
    np.testing.assert_array_equal(next(learner.train(jobs)), jobs[0].model)


def test_a_job_that_diverges_leaves_the_others_of_its_stack_alone():
    learner = learner_for(stack(nn.ReLU()))
    jobs = jobs_for(learner)
    expected = list(learner.train(jobs))
    jobs[0].model[:] = np.nan
    np.testing.assert_array_equal(list(learner.train(jobs))[1:], expected[1:])


def test_a_local_rule_takes_the_plain_step_and_a_trainer_that_cannot_serve_is_refused():
    rule = "tests.clients.learners.test_neural:Sharp"
    assert learner_for(stack(), local=rule).trainer == "plain"
    with pytest.raises(InputError, match="cannot take your local rule"):
        learner_for(stack(), "fused", local=rule)
    with pytest.raises(InputError, match=r"not a plain stack .* Leave trainer out"):
        learner_for(Residual, "fused")
    with pytest.raises(InputError, match=r"it fails there .* Leave trainer out"):
        learner_for(Branching, "side-by-side")


@pytest.mark.parametrize("device", DEVICES)
def test_only_steps_that_keep_coming_are_captured_and_only_a_few_are_kept(device):
    learner = learner_for(convolutional, "captured", device=device, epochs=1, batch_size=8)
    for rows in range(1, 8):
        list(learner.train(jobs_for(learner, [rows])))
    (stream,) = learner._trainer._streams
    assert not stream.graphs
    for rows in range(2, 7):
        list(learner.train(jobs_for(learner, [rows], steps=[np.arange(rows)] * 25)))
    assert 0 < len(stream.graphs) <= captured.MOST_GRAPHS
    assert learner.take_notes() == []


def test_no_graph_is_replayed_once_another_of_its_stream_is_freed():
    learner = learner_for(convolutional, "captured", epochs=1, batch_size=8)
    for rows in (2, 3):
        list(learner.train(jobs_for(learner, [rows], steps=[np.arange(rows)] * 25)))
    (stream,) = learner._trainer._streams
    del stream.graphs[next(iter(stream.graphs))]
    list(learner.train(jobs_for(learner, [3], steps=[np.arange(3)])))
    assert not stream.graphs


def test_a_learners_graphs_go_with_it_without_the_garbage_collector():
    learner = learner_for(convolutional, "captured", epochs=1, batch_size=8)
    list(learner.train(jobs_for(learner, [2], steps=[np.arange(2)] * 25)))
    ((_, replay),) = learner._trainer._streams[0].graphs.values()
    replay = weakref.ref(replay)
    gc.disable()
    try:
        del learner
        assert replay() is None
    finally:
        gc.enable()


def test_a_number_is_never_predicted_in_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    card = torch.device("cuda", 0)
    assert captured.lower_precision(REGRESSION, card) is None
    assert captured.lower_precision(replace(REGRESSION, classes=3), card) == torch.bfloat16


def test_a_users_choice_of_precision_stays_and_costs_no_trainer():
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert learner_for(stack(nn.ReLU())).trainer == "fused"
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    finally:
        torch.backends.cudnn.conv.fp32_precision = before


@pytest.mark.parametrize("broken", [lambda: None, lambda: torch.ones(2) @ torch.ones(3)])
def test_a_replay_that_is_wrong_or_fails_gives_way_to_the_eager_step(monkeypatch, broken):
    monkeypatch.setattr(captured._Stream, "_capture", lambda *_: broken)
    fast, plain = (learner_for(convolutional, name, epochs=9) for name in ("captured", "plain"))
    jobs = jobs_for(plain, [12])
    np.testing.assert_array_equal(list(fast.train(jobs)), list(plain.train(jobs)))
    assert "Steps run eagerly" in fast.take_notes()[0].text


def test_out_of_memory_fewer_jobs_are_trained_at_a_time(monkeypatch):
    fast, plain = (learner_for(convolutional, name) for name in ("captured", "plain"))
    jobs, step, room = jobs_for(plain), Replica.step, 2
    expected = list(plain.train(jobs))

    def crowded_step(*arguments):
        if len(fast._trainer._streams) > room:
            raise torch.OutOfMemoryError
        step(*arguments)

    monkeypatch.setattr(Replica, "step", crowded_step)
    np.testing.assert_array_equal(list(fast.train(jobs)), expected)
    room = 0
    with pytest.raises(RunError, match="Lower batch-size"):
        fast.train(jobs)


@pytest.mark.slow
def test_the_gpu_check_runs_with_only_pytorch_and_numpy():
    absent = [
        "flwr",
        "ray",
        "pandas",
        "scipy",
        "numba",
        "safetensors",
        "pydantic",
        "sklearn",
        "torchvision",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "from experiments.gpu_check import main; sys.exit(main(['--quick']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(trainer in printed for trainer in NETWORKS)
    assert "FAILED" not in printed


def wide(outputs=3):
    """Its layers have more weights than the factors of 24 rows, and fewer than those of 60."""
    layers = [nn.Linear(36, 90), nn.Tanh(), nn.Dropout(0.2), nn.Linear(90, 90, bias=False)]
    return nn.Sequential(nn.Flatten(), *layers, nn.ReLU(), nn.Linear(90, outputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", [TASK, REGRESSION])
@pytest.mark.parametrize(
    ("trainer", "keys", "factored"),
    [
        ("fused", {}, 4),
        ("fused", {"augment": True}, 4),
        ("fused", {"momentum": 0.5}, 0),
        ("fused", {"weight_decay": 0.1}, 0),
        ("plain", {}, 0),
        ("captured", {}, 0),
    ],
)
def test_each_runs_sum_is_that_of_its_plain_models(
    trainer, keys, factored, task, device, monkeypatch
):
    keys = {"weight_decay": 0.0, "device": device} | keys
    build = partial(wide, task.classes or 1)
    fast, plain = (learner_for(build, name, task, **keys) for name in (trainer, "plain"))
    jobs, runs = jobs_for(plain, (3, 30, 12, 1, 9), task), np.array([0, 0, 0, 1, 1])
    jobs = [replace(job, model=jobs[run].model) for job, run in zip(jobs, runs, strict=True)]
    weights, counts, mean = np.array([1.0, 2, 3, 4, 5]), [], FusedTrainer._mean
    monkeypatch.setattr(
        FusedTrainer, "_mean", lambda *given: counts.append(len(given[1])) or mean(*given)
    )
    monkeypatch.setattr(fast._trainer, "_precision", None, raising=False)
    found = fast._trainer.sum_trained(jobs, runs, weights)
    wanted = (np.eye(2)[runs].T * weights) @ np.array(list(plain.train(jobs)))
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    assert sum(counts) == factored
