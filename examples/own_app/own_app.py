"""A Flower app that brings its own learner and rows. In this folder: flwr run . --stream"""

from collections.abc import Iterable, Iterator

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray

import fedgen_flwr

Floats = NDArray[np.floating]


class Logistic(fedgen_flwr.Learner):
    """Logistic regression by SGD."""

    honours = ("epochs", "batch-size", "lr")

    def __init__(self, task: fedgen_flwr.Task, training: fedgen_flwr.Training) -> None:
        self.layout = fedgen_flwr.Layout(weights=task.inputs)
        self.training = training

    def initial(self, rng: np.random.Generator) -> Floats:
        return np.zeros(self.layout.size)

    def train(self, jobs: Iterable[fedgen_flwr.Job]) -> Iterator[Floats]:
        for job in jobs:
            for batch in job.batches(self.training.epochs, self.training.batch_size):
                x, y = job.shard.x[batch].reshape(len(batch), -1), job.shard.y[batch]
                errors = 1 / (1 + np.exp(-x @ job.model)) - y
                job.model -= job.lr * errors @ x / len(batch)
            yield job.model

    def predict(self, models: Floats, x: Floats) -> Floats:
        logits = models @ x.reshape(len(x), -1).T
        return np.stack([np.zeros_like(logits), logits], axis=2)


def rows(context: Context) -> dict[str, tuple[Floats, NDArray[np.integer]]]:
    """Return this node's one client. A real app would read its own files here."""
    number = int(context.node_config["partition-id"])
    rng = np.random.default_rng(number)
    y = rng.integers(2, size=300)
    return {f"shop-{number}": (rng.normal(size=(300, 20)) + 0.5 * (y[:, None] - 0.5), y)}


client = fedgen_flwr.make_client_app(Logistic, rows)
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Train, log the risks of each round, and write a results folder."""
    fedgen_flwr.make_strategy(epochs=5, lr=0.1, **context.run_config).start(grid)
