"""A support vector machine on random Fourier features, one against the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from clients.learners.affine import AffineLearner
from clients.learners.base import NORMALISED_MARGIN, SGD_KEYS, Batch, are_true, rows_in_place
from clients.learners.encoders import FourierFeatures, MixedFeatures
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps, rounded
from clients.protocol.arrays import Array, read_only
from clients.protocol.errors import InputError
from clients.protocol.job import Job
from clients.protocol.model import SHARED_GRAM_ROWS, Task, Training

_NO_GRAM = read_only(np.empty((0, 0), np.float32))
_MOST_GRAM_ROWS = 4096
"""A Gram matrix of so many rows takes 64 MB."""
_ROUNDING = 4e-6
"""How far a product in float32 may be off, as a share of its two vectors' lengths."""
_FEW_MODELS = 8
"""So many models are scored in place. With more, a matrix product repays copying the rows out."""


def _defaults_for(keys: Keys, data: DataFacts) -> dict[str, object]:
    values: dict[str, object] = {"intercept": data.is_own}
    if not data.gets_table_defaults:
        return values
    values |= {"epochs": 10, "anneal": 0.1, "gamma": rounded(1.5 / data.squared_length)}
    if not keys["features"]:
        return values | {"lr": rounded(2 / data.squared_length)}
    return values | ({"lr": 1.0} if keys["kernel"] == "rbf" else {"kernel": "mixed", "lr": 0.3})


def _private_steps(keys: Keys, data: DataFacts) -> PrivateSteps:
    length = data.length
    if keys["features"]:
        length = 4.0 if keys["kernel"] == "mixed" else 1.0
    return PrivateSteps(length, 0.3 / length, 8 / length**2, 50)


def _refusal(keys: Keys, data: DataFacts) -> str:
    if (shrinkage := keys["lr"] * (keys["weight-decay"] + keys["proximal"])) < 1:
        return ""
    return (
        f"lr × (weight-decay + proximal) is {shrinkage:g}, so a step would overshoot. Bring it "
        "below 1."
    )


class SVM(AffineLearner):
    """Hinge-loss SGD, with a machine for each output."""

    family = Family(
        "a support vector machine",
        predicts=("classes",),
        defaults={"epochs": 40, "batch-size": 1, "lr": 0.01, "weight-decay": 1e-4, "init": "zeros"},
        defaults_for=_defaults_for,
        private_steps=_private_steps,
        refusal=_refusal,
        is_light=True,
        gets_baselines=True,
        is_affine=True,
        input_keys=("features", "gamma", "kernel", "seed"),
        usual_classes={"mnist": "1 vs 6", "digits": "0,1,2,3,4 vs 5,6,7,8,9"},
    )
    batch_bytes = 32 << 20
    honours = SGD_KEYS | {
        "anneal", "intercept", "radius", "contraction", "features", "gamma", "kernel", "margin",
        "class-weight",
    }  # fmt: skip

    def __init__(self, task: Task, training: Training) -> None:
        self._width = training.features or task.inputs
        if training.features:
            is_mixed = training.kernel == "mixed"
            features = MixedFeatures if is_mixed else FourierFeatures
            self.encoder = features(task.scaling, training.features, training.gamma, training.seed)
            self._width += task.inputs if is_mixed else 0
        super().__init__(replace(task, shape=(self._width,)), training)
        self.layout = replace(self.layout, vectors=self._outputs)
        self.scores_margins = task.classes == 2
        visits = training.steps * training.batch_size or training.epochs * SHARED_GRAM_ROWS
        self.wants_gram = self._width >= SHARED_GRAM_ROWS and visits >= 4 * SHARED_GRAM_ROWS

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        from clients.learners.hinge import hinge_sgd, steps_of  # Numba is slow to import

        for job in jobs:
            if job.lr * (self._training.weight_decay + job.proximal) >= 1:
                raise InputError(
                    f"With a step size of {job.lr:g}, the pull of {job.proximal:g} that the "
                    "strategy set would overshoot. Bring their product below 1."
                )
            shard = job.shard
            order, stops = steps_of(job, self._training)
            table, index = rows_in_place(shard)
            x = table.reshape(-1, self._width)
            if shard.gram is None and self._gram_pays(len(x), len(order)):
                shard.gram = read_only(x @ x.T)
            offset = () if job.gradient_offset is None else job.gradient_offset
            trained = np.zeros(self.layout.size)
            hinge_sgd(
                read_only(np.asarray(job.model, np.float32)),
                read_only(np.asarray(offset, np.float32)),
                x,
                index,
                shard.y,
                _NO_GRAM if shard.gram is None else shard.gram,
                (order, stops, float(job.lr), float(job.lr_ratio)),
                self._rule(job.proximal, job.sharpness),
                1.0,
                trained,
            )
            yield trained

    def train_batch(self, batch: Batch) -> Array:
        jobs = len(batch.pairs)
        models = self._compiled(batch, np.arange(jobs), np.ones(jobs))
        return super().train_batch(batch) if models is None else models

    def sum_trained(self, batch: Batch, weights: Array) -> Array | None:
        return self._compiled(batch, batch.runs.searchsorted(batch.pairs[:, 0]), weights)

    def _compiled(self, batch: Batch, sums: Array, weights: Array) -> Array | None:
        """Train in one call, if possible. `sums` [jobs] says which sum each model is added to."""
        training = self._training
        if batch.grams is None or batch.prepared or training.steps:
            return None
        from clients.learners.hinge import hinge_sgd_batch

        return hinge_sgd_batch(
            batch.models,
            batch.rates,
            batch.table.reshape(-1, self._width),
            batch.index,
            batch.y,
            batch.edges,
            np.concatenate(batch.grams, axis=None),
            batch.seeds,
            (batch.pairs, sums, weights),
            training.epochs,
            training.batch_size,
            self._rule(training.proximal, 0),
        )

    def _rule(self, proximal: float, sharpness: float) -> Array:
        """Return the argument `rule` of the compiled loops."""
        t = self._training
        return np.array(
            [self._outputs, t.intercept, t.weight_decay, t.radius, proximal, sharpness], float
        )

    def _gram_pays(self, rows: int, visits: int) -> bool:
        """Whether the dual loop repays a Gram matrix, by rough counts of cycles.

        The counts depend on the job alone, never on the stack.
        """
        steps = visits * self._outputs
        dual = rows * rows * self._width / 20 + steps * rows / 6
        return rows <= _MOST_GRAM_ROWS and dual < steps * self._width / 2

    def _signs(self, y: Array) -> Array:
        return np.where(are_true(y, self._outputs), 1.0, -1.0)

    def _slopes(self, outputs: Array, y: Array) -> Array:
        signs = self._signs(y)
        return np.where(signs * outputs < 1, -signs, 0.0)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        if self._outputs == 1:
            x = x.reshape(len(x), -1)
            sums = models[:, : self._width] @ x.T, np.vecdot(x, x)
            return self._two_class_scores(models, x, np.arange(len(x)), y, *sums)
        decisions = self.predict(models, x)
        loss = np.maximum(0, 1 - self._signs(y) * decisions).sum(axis=2)
        return self._errors(_class_margins(decisions, y)) | {"loss": loss}

    def score_in_place(
        self, models: Array, table: Array, index: Array, y: Array
    ) -> dict[str, Array]:
        if self._outputs > 1 or len(models) > _FEW_MODELS:
            rows = slice(index[0], index[-1] + 1) if (np.diff(index) == 1).all() else index
            return self.score(models, table[rows], y)
        from clients.learners.hinge import products_and_squares

        x, weights = table.reshape(len(table), -1), models[:, : self._width].copy()
        sums = products_and_squares(weights, x, index)
        return self._two_class_scores(models, x, index, y, *sums)

    def _two_class_scores(
        self, models: Array, x: Array, index: Array, y: Array, products: Array, squares: Array
    ) -> dict[str, Array]:
        """Score `x[index]` from its `products` with the weights, [runs, rows], and with itself.

        The products are in float32, at twice the speed of `predict`. The few that land within
        rounding of a threshold are done again in float64.
        """
        signs, weights = (2 * y - 1).astype(np.float32), models[:, : self._width]
        intercepts = models[:, self._width :].sum(axis=1)
        margins = (products + intercepts[:, None]) * signs
        row_lengths = np.sqrt(squares + self.layout.intercept)
        lengths = np.outer(np.sqrt(np.vecdot(models, models)), row_lengths)
        distance = np.minimum(np.abs(margins), np.abs(margins - self._training.margin))
        for run, row in np.argwhere(distance < _ROUNDING * lengths).tolist():
            exact = weights[run].astype(float) @ x[index[row]]
            margins[run, row] = (exact + intercepts[run]) * signs[row]
        return self._errors(margins) | {
            "loss": np.maximum(0, 1 - margins),
            NORMALISED_MARGIN: margins / np.maximum(lengths, 1e-30),
        }

    def _errors(self, margins: Array) -> dict[str, Array]:
        return {"risk": ~(margins > 0), "margin_loss": ~(margins > self._training.margin)}


def _class_margins(outputs: Array, y: Array) -> Array:
    """Return the true class's score less the best other's, [runs, rows]. A tie is an error."""
    rows = np.arange(len(y))
    others = outputs.copy()
    others[:, rows, y] = -np.inf
    return outputs[:, rows, y] - others.max(axis=2)
