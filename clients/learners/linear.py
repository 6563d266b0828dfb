"""Linear regression."""

from collections.abc import Iterable, Iterator

import numpy as np

from clients.learners.base import SGD_KEYS, Learner, affine_gradients, quick_outputs, sphere_point
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps, rounded
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.job import Job
from clients.protocol.model import Layout, RowGradients, Task, Training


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


class LinearRegression(Learner):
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
    survives_fork = True
    honours = SGD_KEYS | {"anneal", "intercept", "radius", "contraction", "solver"}
    scores_stacks = True

    def __init__(self, task: Task, training: Training) -> None:
        self._training = training
        self.layout = Layout(task.inputs, int(training.intercept))
        scaling = task.label_scaling if training.solver == "sgd" else Scaling()
        self._centre = scaling.mean[0] if training.intercept else 0.0
        self._unit = scaling.deviation[0]

    def initial(self, rng: np.random.Generator) -> Array:
        model = np.zeros(self.layout.size)
        if self._training.init == "sphere":
            model[self.layout.part("weights")] = sphere_point(rng, self.layout.weights)
        return model

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return map(self._descend, jobs)

    def predict(self, models: Array, x: Array) -> Array:
        outputs: Array = models[:, self.layout.trained] @ self._design(x).T
        return (self._centre + self._unit * outputs)[..., None]

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        labels = (y[:, None] - self._centre) / self._unit
        return affine_gradients(quick_outputs(model, x, self.layout, 1) - labels, x, self.layout)

    def _design(self, x: Array) -> Array:
        inputs = x.reshape(len(x), -1).astype(np.float64)
        return np.column_stack([inputs, np.ones(len(x))]) if self.layout.intercept else inputs

    def _descend(self, job: Job) -> Array:
        t, x = self._training, self._design(job.shard.x)
        y = (job.shard.y - self._centre) / self._unit
        model = job.model.astype(np.float64)
        weights = self.layout.part("weights")
        batches = job.batches(t.epochs, t.batch_size)
        rates = job.lr_ratio ** (np.arange(len(batches)) / len(batches))
        offset = 0.0 if job.gradient_offset is None else job.gradient_offset
        with np.errstate(over="ignore", invalid="ignore"):  # the node reports a divergence
            for batch, lr in zip(batches, rates * (job.lr / rates.mean()), strict=True):
                gradient = _gradient(model, x[batch], y[batch])
                if job.sharpness and (length := np.linalg.norm(gradient)):
                    worst = model + job.sharpness * gradient / length
                    gradient = _gradient(worst, x[batch], y[batch])
                gradient[weights] += t.weight_decay * model[weights]
                model -= lr * (gradient + job.proximal * (model - job.model) + offset)
                if t.radius and (norm := np.linalg.norm(model[weights])) > t.radius:
                    model[weights] *= t.radius / norm
        return model


def _gradient(model: Array, x: Array, y: Array) -> Array:
    return (x @ model - y) @ x / len(y)
