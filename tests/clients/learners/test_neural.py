"""These need only PyTorch, NumPy and pytest, so that they run on a bare GPU machine."""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from clients.learners.neural import networks
from clients.learners.neural.inputs import crop_and_flip, draw_moves, step_draws
from clients.learners.neural.learner import NetworkLearner, choose_device
from clients.learners.neural.local import LocalRule
from clients.learners.neural.replica import Replica
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, RunError
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training

TASK = Task((12, 12, 3), 4, Scaling((120.0,), (60.0,)))
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]


def learner_for(name="resnet8", build=None, task=TASK, **keys):
    training = Training(
        name, **{"batch_size": 8, "lr": 0.05, "device": "cpu", "trainer": "plain", **keys}
    )
    return NetworkLearner(build or partial(getattr(networks, name), task), task, training)


def job_for(learner, seed=0, rows=17):
    rng = np.random.default_rng(seed)
    shard = Shard(rng.integers(0, 256, (rows, *TASK.shape), np.uint8), rng.integers(4, size=rows))
    return Job(
        learner.initial(np.random.default_rng(0)),
        shard,
        seed,
        rows,
        lr=learner._training.lr,
        proximal=learner._training.proximal,
    )


def flat(module):
    buffers = sorted(module.buffers(), key=lambda tensor: not tensor.is_floating_point())
    return torch.cat(
        [t.detach().reshape(-1).float() for t in [*module.parameters(), *buffers]]
    ).numpy()


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [("resnet56", (32, 32, 3), 853_018), ("cnn", (28, 28, 1), 1_199_882)],
)
def test_the_networks_have_the_papers_sizes(name, shape, count):
    assert learner_for(name, task=Task(shape, 10)).layout.weights == count


@pytest.mark.usefixtures("smooth_networks")
@pytest.mark.parametrize(("momentum", "proximal"), [(0.0, 0.0), (0.9, 0.5)])
def test_training_equals_a_plain_loop_down_to_a_last_batch_of_one_row(momentum, proximal):
    learner = learner_for(epochs=2, momentum=momentum, weight_decay=0.01, proximal=proximal)
    torch.manual_seed(0)
    job, module = job_for(learner), networks.resnet8(TASK)
    job.model = flat(module)
    start = [p.detach().clone() for p in module.parameters()]
    decayed = [m.weight for m in module.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=momentum)
    x = (torch.tensor(job.shard.x).permute(0, 3, 1, 2).contiguous() - 120.0) / 60
    for batch in job.batches(2, 8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(x[batch]), torch.tensor(job.shard.y[batch]))
        loss += 0.01 / 2 * sum(p.square().sum() for p in decayed)
        loss += (
            proximal
            / 2
            * sum((p - q).square().sum() for p, q in zip(module.parameters(), start, strict=True))
        )
        loss.backward()
        optimizer.step()
    assert len(batch) == 1
    np.testing.assert_allclose(next(learner.train([job])), flat(module), atol=1e-5)

    expected = nn.functional.cross_entropy(
        module.eval()(x), torch.tensor(job.shard.y), reduction="none"
    )
    scores = learner.score(flat(module)[None], job.shard.x, job.shard.y)
    np.testing.assert_allclose(scores["loss"][0], expected.detach(), atol=1e-4)
    np.testing.assert_array_equal(scores["risk"][0], module(x).argmax(1).numpy() != job.shard.y)


class Sharp(LocalRule):
    """Sharpness-aware training as a user would write it, with the closure."""

    def step(self, optimizer, closure):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        closure()
        length = torch.cat([p.grad.ravel() for p in parameters]).norm()
        moves = [0.1 * p.grad / length for p in parameters]
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data += move
        closure()
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data -= move
        optimizer.step()


def test_sharpness_and_a_rule_with_a_closure_equal_a_plain_loop_with_one_mask_a_step():
    def build():
        layers = [nn.Linear(432, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 4)]
        return nn.Sequential(nn.Flatten(), *layers)

    learner, module = learner_for(build=build), build()
    job = job_for(learner, rows=16)
    job.model = flat(module)
    x = (torch.tensor(job.shard.x).permute(0, 3, 1, 2) - 120.0) / 60
    seeds = [step_draws(job, number)[0] for number in range(2)]
    for batch, seed in zip(job.batches(1, 8), seeds, strict=True):

        def gradients(network, batch=batch, seed=seed):
            torch.manual_seed(seed)
            loss = nn.functional.cross_entropy(network(x[batch]), torch.tensor(job.shard.y[batch]))
            return torch.autograd.grad(loss, list(network.parameters()))

        first, worst = gradients(module), copy.deepcopy(module)
        length = torch.cat([gradient.ravel() for gradient in first]).norm()
        for parameter, gradient in zip(worst.parameters(), first, strict=True):
            parameter.data += 0.1 * gradient / length
        for parameter, gradient in zip(module.parameters(), gradients(worst), strict=True):
            parameter.data -= 0.05 * gradient

    by_rule = learner_for(build=build, local=f"{__name__}:Sharp").train([job])
    np.testing.assert_allclose(next(by_rule), flat(module), atol=1e-5)
    job.sharpness = 0.1
    np.testing.assert_allclose(next(learner.train([job])), flat(module), atol=1e-5)


@pytest.mark.parametrize(("claim", "tuned"), [("", False), ("allocator.claim_process();", True)])
@pytest.mark.slow
def test_the_allocator_is_changed_only_in_fedgens_own_process(claim, tuned):
    script = (
        "from unittest import mock; from clients.learners import allocator;"
        f"from tests.clients.learners.test_neural import learner_for; {claim}"
        "allocator.ctypes = mock.Mock();"
        "allocator.platform = mock.Mock(libc_ver=lambda: ['glibc']);"
        "learner_for(); print(allocator.ctypes.CDLL.called)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(tuned)


@pytest.mark.parametrize("device", DEVICES)
def test_crops_and_flips_equal_slices_of_the_padded_image(device):
    rng = np.random.default_rng(0)
    images, moves = rng.integers(1, 256, (200, 6, 7, 3), np.uint8), draw_moves(rng, 200)
    moved = crop_and_flip(torch.tensor(images, device=device), torch.tensor(moves, device=device))
    for image, (down, across, flip), result in zip(images, moves, moved.cpu().numpy(), strict=True):
        crop = np.pad(image, ((4, 4), (4, 4), (0, 0)))[down : down + 6, across : across + 7]
        np.testing.assert_array_equal(result, crop[:, ::-1] if flip else crop)
    assert moves.min(axis=0).tolist() == [0, 0, 0]
    assert moves.max(axis=0).tolist() == [8, 8, 1]


def test_calibration_gives_the_rows_own_statistics_and_moves_no_weight():
    learner = learner_for(
        build=lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(432, 4)),
        batch_size=50,
    )
    job = job_for(learner)
    model, pixels = learner.calibrate(job), (job.shard.x.reshape(-1, 3) - 120.0) / 60
    expected = np.concatenate([pixels.mean(axis=0), pixels.var(axis=0, ddof=1)])
    np.testing.assert_allclose(model[learner.layout.part("buffers")], expected, rtol=1e-4)
    np.testing.assert_array_equal(model[learner.layout.trained], job.model[learner.layout.trained])


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 2, 3), nn.BatchNorm1d(200), nn.Linear(200, 4)

    def forward(self, x):
        return self.out(self.norm(self.conv(x).view(len(x), -1)))


def test_a_module_with_view_and_flat_normalisation_trains_on_a_last_batch_of_one():
    learner = learner_for(build=Viewing)
    assert np.isfinite(next(learner.train([job_for(learner)]))).all()


def test_the_users_random_state_is_left_alone():
    before = torch.get_rng_state()
    learner = learner_for("cnn")
    next(learner.train([job_for(learner)]))
    assert torch.equal(before, torch.get_rng_state())


def test_an_absent_gpu_and_a_wrong_module_are_refused():
    with pytest.raises(InputError, match="device=cpu"):
        choose_device("cuda:99")
    with pytest.raises(InputError, match="has 7 outputs, and the task needs 4"):
        learner_for(build=lambda: nn.Sequential(nn.Flatten(), nn.Linear(432, 7)))


def test_running_out_of_memory_names_the_key_to_lower(monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError

    learner = learner_for()
    monkeypatch.setattr(Replica, "step", step)
    with pytest.raises(RunError, match="Lower batch-size"):
        next(learner.train([job_for(learner)]))
