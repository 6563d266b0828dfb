"""Linear regression, by SGD or exactly."""

from collections.abc import Iterable, Iterator

import numpy as np

from clients.learners.base import Job, Learner, sphere_point
from clients.protocol.terms import Array, Layout, Scaling, Task, Training


class LinearRegression(Learner):
    """Least squares by SGD on half the squared error.

    With the exact solver a client does not descend. It fills the model's buffers with its
    shard's share of the means of x xᵀ and x y, and the server solves the normal equations.

    SGD fits the standardised label, so that no setting depends on the label's unit.
    """

    scores_stacks = True

    def __init__(self, task: Task, training: Training) -> None:
        self._training = training
        width = task.inputs + training.intercept
        moments = width * (width + 1) if training.solver == "exact" else 0
        self.layout = Layout(task.inputs, int(training.intercept), moments)
        scaling = task.label_scaling if training.solver == "sgd" else Scaling()
        self._centre = scaling.mean[0] if training.intercept else 0.0
        self._unit = scaling.deviation[0]

    def initial(self, rng: np.random.Generator) -> Array:
        model = np.zeros(self.layout.size)
        if self._training.init == "sphere":
            model[self.layout.part("weights")] = sphere_point(rng, self.layout.weights)
        return model

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return map(self._moments if self.layout.buffers else self._descend, jobs)

    def predict(self, models: Array, x: Array) -> Array:
        outputs: Array = models[:, self.layout.trained] @ self._design(x).T
        return (self._centre + self._unit * outputs)[..., None]

    def _design(self, x: Array) -> Array:
        inputs = x.reshape(len(x), -1).astype(np.float64)
        return np.column_stack([inputs, np.ones(len(x))]) if self.layout.intercept else inputs

    def _moments(self, job: Job) -> Array:
        x = self._design(job.shard.x)
        moments = x.T @ np.column_stack([x, job.shard.y]) / job.client_rows
        return np.concatenate([job.model[self.layout.trained], moments.ravel()])

    def _descend(self, job: Job) -> Array:
        t, x, y = (
            self._training,
            self._design(job.shard.x),
            (job.shard.y - self._centre) / self._unit,
        )
        model = job.model.astype(np.float64)
        weights = self.layout.part("weights")
        batches = job.batches(t.epochs, t.batch_size)
        rates = job.lr_ratio ** (np.arange(len(batches)) / len(batches))
        with np.errstate(over="ignore", invalid="ignore"):  # the node reports a divergence
            for batch, lr in zip(batches, rates * (job.lr / rates.mean()), strict=True):
                gradient = (x[batch] @ model - y[batch]) @ x[batch] / len(batch)
                gradient[weights] += t.weight_decay * model[weights]
                model -= lr * (gradient + t.proximal * (model - job.model))
                if t.radius and (norm := np.linalg.norm(model[weights])) > t.radius:
                    model[weights] *= t.radius / norm
        return model
