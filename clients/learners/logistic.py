"""Logistic regression, for two classes or more."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from clients.learners.base import (
    SGD_KEYS,
    Learner,
    affine_gradients,
    class_scores,
    linear_outputs,
    quick_outputs,
    sphere_point,
    with_first_class,
)
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps, rounded
from clients.protocol.arrays import Array, read_only
from clients.protocol.job import Job
from clients.protocol.model import Layout, RowGradients, Task, Training

_NEWTON_BY_DEFAULT = 500
_MOST_FOR_NEWTON = 2000


def _coefficients(data: DataFacts) -> int:
    return (math.prod(data.shape) + 1) * (1 if data.classes == 2 else data.classes)


def _defaults_for(keys: Keys, data: DataFacts) -> dict[str, object]:
    needs_shards = keys["time-column"] or keys["held-out"] == "checkpoint"
    is_small_table = data.squared_length and _coefficients(data) <= _NEWTON_BY_DEFAULT
    values: dict[str, object] = {
        "solver": "exact" if is_small_table and not needs_shards else "sgd"
    }
    if data.gets_table_defaults:
        values |= {"lr": rounded(8 / (data.squared_length + 1)), "anneal": 0.1}
    return values


def _private_steps(keys: Keys, data: DataFacts) -> PrivateSteps:
    room = min(data.classes / 2, 4)  # more classes need larger weights, and curve the loss less
    if data.squared_length:  # a dictionary's ranges are off-centre, which takes longer steps
        noise = 0.7 * room / data.length
        return PrivateSteps(0.75 * data.length, noise, 8 * room / data.length**2, 200)
    # Pixels share little of the curvature.
    return PrivateSteps(data.length / 2, 0.3 * room / data.length, 32 * room / data.length**2, 100)


def _refusal(keys: Keys, data: DataFacts) -> str:
    if keys["solver"] != "exact" or _coefficients(data) <= _MOST_FOR_NEWTON:
        return ""
    return (
        f"solver='exact' takes up to {_MOST_FOR_NEWTON:,} coefficients, and this model has "
        f"{_coefficients(data):,}. Set solver=sgd."
    )


class LogisticRegression(Learner):
    """SGD on the cross-entropy. The flat model is [outputs, inputs] weights, then the intercepts.

    Two classes have one output, the log odds of the second.
    """

    family = Family(
        "a logistic regression",
        predicts=("classes",),
        reveals_rows=False,
        defaults={
            "epochs": 20, "batch-size": 10, "lr": 0.1, "weight-decay": 1e-4, "init": "zeros",
            "intercept": True,
        },
        defaults_for=_defaults_for,
        private_steps=_private_steps,
        refusal=_refusal,
        algorithm="newton",
        guarded_algorithm="bfgs",
        solver_keys=("weight-decay",),
        is_light=True,
        gets_baselines=True,
        is_affine=True,
        has_coefficients=True,
    )  # fmt: skip
    survives_fork = True
    honours = SGD_KEYS | {"anneal", "intercept", "solver", "class-weight"}
    gives_log_odds = True
    scores_stacks = True

    def __init__(self, task: Task, training: Training) -> None:
        self._training = training
        self._outputs = 1 if task.classes == 2 else task.classes
        self.layout = Layout(self._outputs * task.inputs, self._outputs * training.intercept)

    def initial(self, rng: np.random.Generator) -> Array:
        model = np.zeros(self.layout.size)
        if self._training.init == "sphere":
            model[self.layout.part("weights")] = sphere_point(rng, self.layout.weights)
        return model

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return map(self._descend, jobs)

    def _parts(self, flat: Array) -> tuple[Array, Array]:
        """Return copies of the weights [outputs, inputs] and of the intercepts [outputs]."""
        weights = flat[self.layout.part("weights")].astype(np.float32).reshape(self._outputs, -1)
        intercepts = np.zeros(self._outputs)
        intercepts[: self.layout.intercept] = flat[self.layout.part("intercept")]
        return weights, intercepts

    def _descend(self, job: Job) -> Array:
        from clients.learners.hinge import steps_of  # Numba is slow to import
        from clients.learners.softmax import softmax_sgd

        training, (weights, intercepts) = self._training, self._parts(job.model)
        constants = weights[:0], np.zeros(self._outputs)
        if job.proximal or job.gradient_offset is not None:
            offset = 0.0 if job.gradient_offset is None else job.gradient_offset
            constants = self._parts(offset - job.proximal * job.model.astype(np.float64))
        order, stops = steps_of(job, training)
        x = np.asarray(job.shard.x, np.float32).reshape(len(job.shard.y), -1)
        falling = job.lr_ratio ** (np.arange(len(stops)) / len(stops))
        decay, pull = float(training.weight_decay), float(job.proximal)
        softmax_sgd(
            weights,
            intercepts,
            constants,
            (read_only(x), order, job.shard.y[order]),
            stops,
            falling * (job.lr * len(stops) / falling.sum()),
            (float(training.intercept), decay, pull, float(job.sharpness)),
        )
        return np.concatenate([weights.ravel(), intercepts[: self.layout.intercept]])

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        outputs = with_first_class(quick_outputs(model, x, self.layout, self._outputs)[None])[0]
        slopes = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        slopes /= slopes.sum(axis=1, keepdims=True)
        slopes[np.arange(len(y)), y] -= 1
        return affine_gradients(slopes[:, -self._outputs :], x, self.layout)

    def predict(self, models: Array, x: Array) -> Array:
        return with_first_class(linear_outputs(models, x, self.layout, self._outputs))

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        return class_scores(self.predict(models, x), y)
