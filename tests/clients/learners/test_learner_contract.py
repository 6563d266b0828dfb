"""What every learner must do, the built-in ones and a user's alike."""

from dataclasses import replace

import numpy as np
import pytest

from clients.learners.registry import FAMILIES, encoder_of, make_learner
from clients.protocol.arrays import read_only
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training

IMAGES, TABLE, NUMBERS = Task((8, 8, 1), 3), Task((6,), 2), Task((6,), 0)


def usual(model):
    """Return a task that a built-in family takes, and plain keys."""
    task = IMAGES if "classes" in FAMILIES[model].predicts else NUMBERS
    return task, Training(model, batch_size=4, intercept=True, device="cpu", hidden="8")


CASES = {model: usual(model) for model in FAMILIES if FAMILIES[model].has_sgd} | {
    "svm with features": (TABLE, Training("svm", features=50, init="sphere")),
    "resnet8 with augmentation": (
        IMAGES,
        Training("resnet8", batch_size=4, augment=True, momentum=0.9, device="cpu"),
    ),
    "a user's": (TABLE, Training("examples.own_app.own_app:Logistic", batch_size=4)),
}


@pytest.fixture(params=CASES)
def case(request):
    task, training = CASES[request.param]
    learner, rng = make_learner(task, training), np.random.default_rng(0)
    x = read_only(encoder_of(learner, task)(rng.normal(size=(9, *task.shape)).astype(np.float32)))
    y = read_only(rng.integers(task.classes, size=9) if task.classes else rng.normal(size=9))
    start = learner.initial(rng).astype(np.float32)
    return learner, lambda seed, rows=9: Job(start.copy(), Shard(x[:rows], y[:rows]), seed, 9)


def test_the_first_model_fits_the_layout_and_follows_the_seed(case):
    learner, _ = case
    first, again = (learner.initial(np.random.default_rng(3)) for _ in range(2))
    assert first.shape == (learner.layout.size,)
    np.testing.assert_array_equal(first, again)


def test_a_job_depends_on_nothing_that_came_before(case):
    learner, job = case
    (alone,) = learner.train([job(1)])
    _, after = learner.train([job(2), job(1)])
    rounding = 1e-7 if learner.trainer in ("fused", "side-by-side") else 0
    np.testing.assert_allclose(alone, after, rtol=0, atol=rounding)
    assert not np.array_equal(alone, job(1).model)


def test_a_shard_of_one_row_trains(case):
    learner, job = case
    (model,) = learner.train([job(1, rows=1)])
    assert np.isfinite(model).all()


def test_a_model_scores_the_same_in_a_stack_as_alone(case):
    learner, job = case
    stack, shard = np.array(list(learner.train([job(1), job(2)])), np.float32), job(0).shard
    together, alone = (
        learner.score(models, shard.x, shard.y)["risk"] for models in (stack, stack[1:])
    )
    assert together.shape == (2, 9)
    np.testing.assert_allclose(together[1], alone[0], atol=1e-6)


@pytest.mark.parametrize("model", ["svm", "logistic", "linear"])
def test_a_momentum_that_is_meant_for_another_model_of_the_sweep_changes_nothing(model):
    (task, training), rng = usual(model), np.random.default_rng(0)
    training = replace(training, features=0)
    x = read_only(rng.normal(size=(9, *task.shape)).astype(np.float32))
    y = read_only(rng.integers(task.classes, size=9) if task.classes else rng.normal(size=9))
    trained = []
    for momentum in (0.0, 0.9):
        learner = make_learner(task, replace(training, momentum=momentum))
        trained += learner.train([Job(learner.initial(rng), Shard(x, y), 0, 9)])
    np.testing.assert_array_equal(*trained)
