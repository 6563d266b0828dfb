"""Linear regression."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from clients.learners.affine import AffineLearner, affine_outputs, design_matrix
from clients.learners.base import SGD_KEYS, descend, in_label_units, standardised
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps, rounded
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.job import Job
from clients.protocol.model import Task, Training


def _defaults_for(keys: Keys, data: DataFacts) -> dict[str, object]:
    values: dict[str, object] = {"intercept": data.is_own}
    if data.gets_table_defaults:
        values |= {"epochs": 50, "lr": rounded(0.5 / (data.squared_length + 1)), "anneal": 0.1}
    return values


def _private_steps(keys: Keys, data: DataFacts) -> PrivateSteps:
    return PrivateSteps(data.length / 2, 0.7 / data.length, 1.5 / data.length**2, 200, anneal=0.3)


def _refusal(keys: Keys, data: DataFacts) -> str:
    if keys["solver"] == "exact" and len(data.shape) > 1:
        return "solver='exact' is for tables, and these are images. Set solver=sgd."
    return ""


class LinearRegression(AffineLearner):
    """Least squares by SGD on half the squared error.

    SGD fits the standardised label, so that no setting depends on the label's unit. The exact
    solver is an algorithm, whose coefficients are in the label's own unit.
    """

    family = Family(
        "a linear regression",
        predicts=("number",),
        reveals_rows=False,
        defaults={"epochs": 10, "batch-size": 10, "lr": 0.01, "init": "zeros"},
        defaults_for=_defaults_for,
        private_steps=_private_steps,
        refusal=_refusal,
        algorithm="least-squares",
        is_light=True,
        gets_baselines=True,
        is_affine=True,
        has_coefficients=True,
    )
    honours = SGD_KEYS | {"anneal", "intercept", "radius", "contraction", "solver"}

    def __init__(self, task: Task, training: Training) -> None:
        # In a sweep it may get a momentum that is meant for another model.
        super().__init__(task, replace(training, momentum=0.0))
        scaling = task.label_scaling if training.solver == "sgd" else Scaling()
        self._scaling = scaling if training.intercept else Scaling(deviation=scaling.deviation)

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return map(self._descend, jobs)

    def predict(self, models: Array, x: Array) -> Array:
        return in_label_units(affine_outputs(models, x, self.layout), self._scaling)

    def _slopes(self, outputs: Array, y: Array) -> Array:
        return outputs - standardised(y[:, None], self._scaling)

    def _descend(self, job: Job) -> Array:
        x, y = design_matrix(job.shard.x, self.layout), standardised(job.shard.y, self._scaling)
        batches = job.batches(self._training.epochs, self._training.batch_size)

        def gradient_at(model: Array, step: int) -> Array:
            rows, labels = x[batches[step]], y[batches[step]]
            gradient = _gradient(model, rows, labels)
            if job.sharpness and (length := np.linalg.norm(gradient)):
                return _gradient(model + job.sharpness * gradient / length, rows, labels)
            return gradient

        with np.errstate(over="ignore", invalid="ignore"):  # the node reports a divergence
            return descend(job, self._training, self.layout, len(batches), gradient_at)


def _gradient(model: Array, x: Array, y: Array) -> Array:
    return (x @ model - y) @ x / len(y)
