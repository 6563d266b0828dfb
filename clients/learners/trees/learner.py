"""Boosted trees as a learner. It only predicts; its family's algorithm grows the trees."""

import math

import numpy as np

from clients.learners.base import Learner, in_label_units, outputs_of, scores_of, with_first_class
from clients.learners.family import DataFacts, Family, Keys
from clients.learners.trees import forest
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.model import Layout, Task, Training

_MOST_SUMS = 20_000_000


def _refusal(keys: Keys, data: DataFacts) -> str:
    return "" if data.squared_length else "model=trees is for tables. Choose another model."


class BoostedTrees(Learner):
    """One tree for each round and output. A regression's trees predict the standardised label."""

    family = Family(
        "a forest of boosted trees",
        defaults={"R": 50, "lr": 0.22, "init": "zeros"},
        defaults_for=lambda keys, data: {"weight-decay": 3.0 if data.classes else 10.0},
        refusal=_refusal,
        algorithm="boosting",
        fitted_by="summed histograms",
        solver_keys=("lr", "weight-decay"),
        has_sgd=False,
        is_light=True,
        gets_baselines=True,
        grows=True,
        needs_bins=True,
        needs_secure_sums=True,
    )
    survives_fork = True
    batch_bytes = 256 << 20
    honours = frozenset(("lr", "weight-decay", "depth", "class-weight", "solver"))

    def __init__(self, task: Task, training: Training) -> None:
        self._task, self._depth = task, training.depth
        shape = (outputs_of(task), 1 << training.depth)
        self.layout = Layout(training.rounds * forest.field_count(task) * math.prod(shape))
        features = forest.features_of(task)
        self.encoder = forest.Bins(features)
        self.gives_log_odds = bool(task.classes)
        self.sums_size = 3 * math.prod(shape) * sum(one.bins for one in features) // 2
        if (size := max(self.sums_size, self.layout.size)) > _MOST_SUMS:
            raise InputError(
                f"model=trees would send {size:,} numbers in a round, and the limit is "
                f"{_MOST_SUMS:,}. Lower depth or R, or drop columns."
            )

    def initial(self, rng: np.random.Generator) -> Array:
        return np.zeros(self.layout.size)

    def trees(self, model: Array) -> Array:
        """Return a flat model as a forest."""
        return forest.as_forest(model, self._task, self._depth)

    def predict(self, models: Array, x: Array) -> Array:
        outputs = np.array([forest.forest_outputs(self.trees(model), x) for model in models])
        if self._task.classes:
            return with_first_class(outputs)
        return in_label_units(outputs, self._task.label_scaling)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        return scores_of(self.predict(models, x), y)
