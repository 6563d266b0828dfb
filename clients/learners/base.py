"""The interface that every learner implements, ours and the user's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from clients.learners.encoders import Encoder
from clients.protocol.errors import InputError, listing
from clients.protocol.messages import TensorInfo
from clients.protocol.terms import Array, Layout, read_only

NORMALISED_MARGIN = "normalised_margin"
"""The name under which a linear two-class learner scores y<w, x> / (|w| |x|)."""


@dataclass(slots=True)
class Shard:
    """A read-only copy of one shard: encoded inputs [rows, ...] and labels [rows].

    Runs that train on the same shard get the same object. `gram` is x @ x.T, if the learner
    `wants_gram` and the node has it at hand.
    """

    x: Array
    y: Array
    gram: Array | None = None


@dataclass(slots=True)
class Job:
    """One client's training in one round of one run.

    Attributes:
        model: The flat model to start from; the job's own copy.
        shard: The only rows that the job may use.
        seed: The source of all its randomness.
        client_rows: The size of all the client's shards together.
        steps: Under the `steps` schedule, the shard's rows in each step. Use `batches`.
        first_step: Under the `steps` schedule, how many steps the client has taken before.
        lr: This round's step size; the mean one, if it falls by `lr_ratio` within the round.
    """

    model: Array
    shard: Shard
    seed: int
    client_rows: int
    steps: list[Array] | None = None
    first_step: int = 0
    lr: float = 0.01
    lr_ratio: float = 1.0

    def batches(self, epochs: int, batch_size: int) -> list[Array]:
        """Return the shard's rows in each step: the schedule's, or else reshuffled epochs."""
        if self.steps is not None:
            return self.steps
        rng = np.random.default_rng(self.seed)
        rows = len(self.shard.y)
        orders = (rng.permutation(rows) for _ in range(epochs))
        return [
            order[at : at + batch_size] for order in orders for at in range(0, rows, batch_size)
        ]


@dataclass(slots=True)
class Batch:
    """Jobs packed into arrays, so that a compiled learner can take them all in one call.

    Attributes:
        models: [runs, parameters], read-only.
        table, index: The shards' rows are `table[index]`, end to end. Copying them out would take
            as long as training an SVM, so its loop reads them in place; a `Job` gets a copy.
        y: Their labels. Shard s has the rows from `edges[s]` to `edges[s + 1]`.
        grams: Each shard's Gram matrix, if the learner `wants_gram` and the node has them all.
        details: For each shard, the fields of `Job` from `seed` on.
        pairs: [jobs, 2]: each job's model and shard, sorted by shard.
        rates: [runs, 2]: each model's `Job.lr` and `Job.lr_ratio`.
    """

    models: Array
    table: Array
    index: Array
    y: Array
    edges: Array
    grams: list[Array] | None
    details: list[tuple[int, int, list[Array] | None, int]]
    pairs: Array
    rates: Array

    def jobs(self) -> Iterator[Job]:
        """Unpack the jobs, each with a copy of its model and of its own shard alone."""
        for at, pairs in groupby(self.pairs.tolist(), lambda pair: int(pair[1])):
            own = slice(self.edges[at], self.edges[at + 1])
            x, y = self.table[self.index[own]], self.y[own].copy()
            shard = Shard(
                read_only(x), read_only(y), read_only(self.grams[at].copy()) if self.grams else None
            )
            for model, _ in pairs:
                yield Job(self.models[model].copy(), shard, *self.details[at], *self.rates[model])


class Learner(ABC):
    """Makes, trains and scores flat models. It keeps no state between calls.

    Attributes:
        layout: The sizes of a flat model's parts.
        encoder: What is applied to rows before they are handed over; None standardises them.
        device: Where it computes, for the record.
        scores_stacks: Whether scoring many models on the same rows is much cheaper than apart.
        wants_gram: Whether it can use the products of a shard's rows.
        tensors: The named pieces of a flat model, if it has any.
        batch_bytes: How much to hand over at a time.
    """

    layout: Layout
    encoder: Encoder | None = None
    device: str = "cpu"
    scores_stacks: bool = False
    wants_gram: bool = False
    tensors: tuple[TensorInfo, ...] = ()
    batch_bytes: int = 8 << 20

    @abstractmethod
    def initial(self, rng: np.random.Generator) -> Array:
        """Return a first model, [parameters]."""

    @abstractmethod
    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        """Yield each job's trained model, [parameters], in the order of the jobs."""

    @abstractmethod
    def predict(self, models: Array, x: Array) -> Array:
        """Return [runs, rows, outputs] for `models` [runs, parameters].

        The outputs are a score for each class, or one number for a regression.
        """

    def train_batch(self, batch: Batch) -> Array:
        """Return the batch's trained models, [jobs, parameters]. Not a public interface."""
        # Copied as they come, in case a learner yields the same array again and again.
        models = [np.array(model, np.float64) for model in self.train(batch.jobs())]
        shapes = {model.shape for model in models}
        if len(models) != len(batch.pairs) or shapes != {(self.layout.size,)}:
            raise InputError(
                f"{type(self).__name__}.train gave {len(models)} models of shape {listing(shapes)} "
                f"for {len(batch.pairs)} jobs. It must yield one of shape ({self.layout.size},) "
                "for each."
            )
        return np.array(models)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        """Return losses by name, each [runs, rows]. One of them is 'risk'."""
        outputs = self.predict(models, x)
        if y.dtype.kind == "f":
            return {"risk": (outputs[..., 0] - y) ** 2}
        # A model that predicts NaN has diverged, and must not pass for one that is merely wrong.
        wrong = ~(class_margins(outputs, y) > 0)
        return {"risk": np.where(np.isnan(outputs).any(axis=2), np.nan, wrong)}

    def calibrate(self, job: Job) -> Array:
        """Return the job's model with its buffers estimated anew on the job's rows."""
        return job.model

    def take_notes(self) -> list[str]:
        """Return what the user should be told since the last call."""
        return []


def class_margins(outputs: Array, y: Array) -> Array:
    """Return the true class's score less the best other's, [runs, rows]. A tie is an error."""
    rows = np.arange(len(y))
    others = outputs.copy()
    others[:, rows, y] = -np.inf
    margins: Array = outputs[:, rows, y] - others.max(axis=2)
    return margins


def sphere_point(rng: np.random.Generator, size: int) -> Array:
    """Return a uniformly drawn unit vector."""
    point = rng.standard_normal(size)
    return point / np.linalg.norm(point)
