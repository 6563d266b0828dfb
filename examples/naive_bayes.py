"""Gaussian naive Bayes: a model that is neither linear nor a network, and needs no PyTorch.

fedgen run dataset=patients.csv label-column=disease model=naive_bayes:NaiveBayes
"""

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Family, Job, Layout, Learner, Round, Task, Update

LEAST_VARIANCE = 0.01  # of a standardised input, so that a constant one rules out no class


class SumMoments(Algorithm):
    """Clients send each class's count, sum and sum of squares. The model is their pooled fit."""

    trains = False

    def init(self, model: Array) -> Arrays:
        return {"moments": np.zeros(len(model))}

    def finish(self, job: Job, trained: Array) -> Update:
        x = job.shard.x.reshape(len(job.shard.y), -1).astype(np.float64)
        moments = np.zeros((3, job.layout.vectors, x.shape[1]))
        for power in range(3):
            np.add.at(moments[power], job.shard.y, x**power * job.row_weights[:, None])
        return Update(trained, send={"moments": moments.ravel() / job.client_rows})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        moments = state["moments"] + round.means["moments"]
        share, sums, squares = moments.reshape(3, -1)
        mean, square = np.array([sums, squares]) / np.maximum(share, 1e-12)
        return np.concatenate([share, mean, square - mean**2]), {"moments": moments}


class NaiveBayes(Learner):
    """A model is [3, classes, inputs]: each class's share of the rows, means and variances."""

    family = Family(
        "a naive Bayes classifier",
        predicts=("classes",),
        defaults={"init": "zeros"},
        algorithm=SumMoments,
        has_sgd=False,
        is_light=True,
    )
    honours = ()
    gives_log_odds = True

    def __init__(self, task: Task) -> None:
        self.layout = Layout(3 * task.classes * task.inputs, vectors=task.classes)

    def initial(self, rng: np.random.Generator) -> Array:
        return np.zeros(self.layout.size)

    def predict(self, models: Array, x: Array) -> Array:
        parts = models.reshape(len(models), 3, self.layout.vectors, -1)
        share, mean, variance = np.split(parts, 3, axis=1)  # each [runs, 1, classes, inputs]
        variance = variance + LEAST_VARIANCE
        distance = (x.reshape(len(x), 1, -1) - mean) ** 2 / variance + np.log(variance)
        return np.log(share[..., 0] + 1e-12) - distance.sum(axis=3) / 2
