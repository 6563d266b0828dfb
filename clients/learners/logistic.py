"""Logistic regression, for two classes or more."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from clients.learners.affine import AffineLearner
from clients.learners.base import SGD_KEYS, are_true, scores_of, steady_gradient, with_first_class
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps, rounded
from clients.protocol.arrays import Array, read_only
from clients.protocol.job import Job

_NEWTON_BY_DEFAULT = 500
_MOST_FOR_NEWTON = 2000
"""Up to how many coefficients the exact solver is the default, and up to how many it is allowed."""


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


class LogisticRegression(AffineLearner):
    """SGD on the cross-entropy. Two classes have one output, the log odds of the second."""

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
    honours = SGD_KEYS | {"anneal", "intercept", "solver", "class-weight"}
    gives_log_odds = True

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return map(self._descend, jobs)

    def _descend(self, job: Job) -> Array:
        from clients.learners.hinge import steps_of  # Numba is slow to import
        from clients.learners.softmax import softmax_sgd

        training, (weights, intercepts) = self._training, self._parts(job.model)
        constants = weights[:0], np.zeros(self._outputs)
        if job.proximal or job.gradient_offset is not None:
            constants = self._parts(steady_gradient(job, job.model.astype(np.float64)))
        order, stops = steps_of(job, training)
        x = np.asarray(job.shard.x, np.float32).reshape(len(job.shard.y), -1)
        rates = training.intercept, training.weight_decay, job.proximal, job.sharpness
        softmax_sgd(
            weights,
            intercepts,
            constants,
            read_only(x),
            order,
            job.shard.y[order],
            stops,
            job.step_sizes(len(stops)),
            np.array(rates, float),
        )
        return np.concatenate([weights.ravel(), intercepts[: self.layout.intercept]])

    def _slopes(self, outputs: Array, y: Array) -> Array:
        scores = with_first_class(outputs[None])[0]
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        return chances[:, -self._outputs :] - are_true(y, self._outputs)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        return scores_of(self.predict(models, x), y)
