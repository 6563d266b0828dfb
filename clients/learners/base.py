"""The interface that every learner implements, ours and the user's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from clients.learners.encoders import Encoder
from clients.learners.family import Family
from clients.protocol.arrays import Array, read_only
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, Note, listing
from clients.protocol.job import Job, Shard
from clients.protocol.model import Layout, RowGradients, Task, Training
from clients.protocol.plugins import declared

NORMALISED_MARGIN = "normalised_margin"
"""The name under which a linear two-class learner scores y<w, x> / (|w| |x|)."""

SGD_KEYS = frozenset(
    (
        "epochs",
        "batch-size",
        "lr",
        "lr-decay",
        "weight-decay",
        "proximal",
        "gradient-offset",
        "sharpness",
    )
)
"""What every built-in learner honours."""


class _ShardInPlace(Shard):
    """A shard whose inputs are copied out of the node's table only if they are read."""

    _table: Array
    _index: Array
    _gram: Array | None

    def __init__(self, table: Array, index: Array, y: Array, gram: Array | None) -> None:
        vars(self).update(_table=table, _index=index, _gram=gram, y=read_only(y.copy()))

    def __setattr__(self, name: str, value: object) -> None:
        if name != "gram":
            raise InputError(
                "Other runs may share this shard. To train on other rows, set job.shard to a new "
                "fedgen_flwr.Shard(x, y)."
            )
        vars(self)[name] = value

    @cached_property
    def x(self) -> Array:  # type: ignore[override]
        return read_only(self._table[self._index])

    @cached_property
    def gram(self) -> Array | None:  # type: ignore[override]
        return None if self._gram is None else read_only(self._gram.copy())


def rows_in_place(shard: Shard) -> tuple[Array, Array]:
    """Return a table, and where a shard's rows are in it.

    A shard that has its Gram matrix is read in the node's table. Any other is its own table.
    """
    if isinstance(shard, _ShardInPlace) and shard.gram is not None:
        return shard._table, shard._index
    return shard.x, np.arange(len(shard.y))


@dataclass(slots=True)
class Batch:
    """Jobs packed into arrays, so that a compiled learner can take them all in one call.

    Attributes:
        models: [runs, parameters], read-only.
        rates: [runs, 2]: each model's `Job.lr` and `Job.lr_ratio`.
        table, index: The shards' rows are `table[index]`, end to end. Copying them out would take
            as long as training an SVM, so its loop reads them in place; a `Job` gets a copy.
        y: Their labels. Shard s has the rows from `edges[s]` to `edges[s + 1]`.
        grams: Each shard's Gram matrix, if the learner `wants_gram` and the node has them all.
        seeds: Each shard's `Job.seed`.
        pairs: [jobs, 2]: each job's model and shard, sorted by shard.
        make_jobs: Takes each job's shard. The jobs share their run's read-only model.
        prepared: The jobs, once an algorithm's hooks have seen them. They are then trained in
            place of what the arrays describe.
    """

    models: Array
    rates: Array
    table: Array
    index: Array
    y: Array
    edges: Array
    grams: list[Array] | None
    seeds: Array
    pairs: Array
    make_jobs: Callable[[Iterable[Shard]], Iterator[Job]]
    prepared: list[Job] | None = None

    @property
    def runs(self) -> Array:
        """The distinct models that the jobs start from, in ascending order."""
        return np.unique(self.pairs[:, 0])

    def jobs(self) -> Iterator[Job]:
        """Unpack the jobs, each with a copy of its model and of its own shard alone."""
        if self.prepared is not None:
            yield from self.prepared
            return
        for job in self.make_jobs(self.shards()):
            job.model = job.model.copy()
            yield job

    def shards(self) -> Iterator[Shard]:
        """Yield each job's shard."""
        for at, jobs in groupby(self.pairs[:, 1].tolist()):
            own = slice(self.edges[at], self.edges[at + 1])
            gram = self.grams[at] if self.grams else None
            shard = _ShardInPlace(self.table, self.index[own], self.y[own], gram)
            yield from (shard for _ in jobs)


class Learner(ABC):
    """Makes, trains and scores flat models. It keeps no state between calls.

    Attributes:
        family: On the class: what kind of model it is, with its title and its defaults.
        layout: The sizes of a flat model's parts.
        honours: The keys that it acts on, such as 'momentum', and the fields of `Job` that an
            algorithm may set: 'lr', 'proximal', 'gradient-offset' and 'sharpness'. Any other is
            refused. With None it takes any key, with a warning, and none of those fields.
        encoder: What is applied to rows before they are handed over; None standardises them.
        device: Where it computes, for the record.
        trainer: Which of its ways of training it has chosen, for the record.
        joins_runs: Whether it takes the jobs of all trials, step sizes and pulls in one batch.
        survives_fork: Whether it still works in a process that was forked after its use.
        scores_stacks: Whether scoring many models on the same rows is cheaper than apart.
        fetch_cost: With how many models a row could be scored in the time of fetching it.
        gives_log_odds: Whether a softmax turns what `predict` returns into probabilities.
        takes_plain_steps: Whether it trains by SGD, with or without momentum.
        scores_margins: Whether `score` also gives `NORMALISED_MARGIN`.
        wants_gram: Whether it can use the products of a shard's rows.
        has_pretrained_parts: Whether it computes with trained values beside the flat model's.
        sums_size: How many numbers its own algorithm sends; by default, a square matrix.
        batch_bytes: How much to hand over at a time.
        gradient_rows: How many rows `row_gradients` takes at a time.
    """

    family = Family()
    layout: Layout
    honours: Collection[str] | None = None
    encoder: Encoder | None = None
    device: str = "cpu"
    trainer: str = ""
    joins_runs: bool = False
    survives_fork: bool = False
    scores_stacks: bool = False
    fetch_cost: float = 40
    gives_log_odds: bool = False
    takes_plain_steps: bool = True
    scores_margins: bool = False
    wants_gram: bool = False
    has_pretrained_parts: bool = False
    sums_size: int = 0
    batch_bytes: int = 8 << 20
    gradient_rows: int = 512

    @abstractmethod
    def initial(self, rng: np.random.Generator) -> Array:
        """Return a first model, [parameters]."""

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        """Yield each job's trained model, [parameters], in the order of the jobs."""
        raise InputError(
            f"{type(self).__name__} has no method `train`. Write one, or give its family an "
            "algorithm and has_sgd=False."
        )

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

    def sum_trained(self, batch: Batch, weights: Array) -> Array | None:
        """Return the weighted sum of the trained models of each of `batch.runs`, in float64.

        A learner that has nothing faster than `train_batch` returns None. Not a public interface.
        """
        return None

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        """Return losses by name, each [runs, rows]. One of them is 'risk'."""
        outputs = self.predict(models, x)
        if y.dtype.kind == "f":
            return scores_of(outputs, y)
        # A model that predicts NaN has diverged, and must not pass for one that is merely wrong.
        wrong = outputs.argmax(axis=2) != y
        return {"risk": np.where(np.isnan(outputs).any(axis=2), np.nan, wrong)}

    def score_in_place(
        self, models: Array, table: Array, index: Array, y: Array
    ) -> dict[str, Array]:
        """Return `score` of the rows `table[index]`. Not a public interface."""
        return self.score(models, table.take(index, axis=0), y)

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        """Return each row's gradient of the loss, without any penalty. `epsilon` needs that.

        A row's gradient must not depend on the other rows.
        """
        raise InputError(
            f"epsilon needs each row's gradient, and {type(self).__name__} has no method "
            "`row_gradients`. Write one, or leave epsilon out."
        )

    def calibrate(self, job: Job) -> Array:
        """Return the job's model with its buffers estimated anew on the job's rows."""
        return job.model

    def copies_that_fit(self) -> int:
        """Return how many nodes fit on its GPU, by its work so far. Not a public interface."""
        return 1

    def take_notes(self) -> Sequence[Note | str]:
        """Return what the user should be told since the last call."""
        return []


def honoured_by(learner: Learner) -> tuple[str, ...] | None:
    """Return what a learner declares that it honours, spelt with hyphens."""
    names = declared(learner, "honours", ["train"])
    return None if names is None else tuple(sorted(name.replace("_", "-") for name in names))


def scores_of(outputs: Array, y: Array) -> dict[str, Array]:
    """Return a number's squared error, or else the 0-1 risk and the cross-entropy of log odds."""
    if y.dtype.kind == "f":
        return {"risk": (outputs[..., 0] - y) ** 2}
    with np.errstate(invalid="ignore"):
        shifted = outputs - outputs.max(axis=2, keepdims=True)
        losses = np.log(np.exp(shifted).sum(axis=2)) - shifted[:, np.arange(len(y)), y]
        wrong = outputs.argmax(axis=2) != y
    # An overflow is a divergence, and must not pass for a model that is merely wrong.
    return {"risk": np.where(np.isfinite(losses), wrong, np.nan), "loss": losses}


def with_first_class(outputs: Array) -> Array:
    """Where a single output says how far the second class is ahead, give the first the score 0."""
    if outputs.shape[2] > 1:
        return outputs
    return np.concatenate([np.zeros_like(outputs), outputs], axis=2)


def steady_gradient(job: Job, start: Array) -> Array:
    """Return what each step's gradient has added whatever the model: the offset, less μ w₀.

    `start` is w₀, the trained parameters that the job begins with.
    """
    pull = -job.proximal * start
    return pull if job.gradient_offset is None else pull + job.gradient_offset


def standardised(labels: Array, scaling: Scaling) -> Array:
    """Return a regression's labels in deviations from their mean."""
    return (labels - scaling.mean[0]) / scaling.deviation[0]


def in_label_units(outputs: Array, scaling: Scaling) -> Array:
    """Undo `standardised`."""
    return scaling.mean[0] + scaling.deviation[0] * outputs


def outputs_of(task: Task) -> int:
    """Return how many scores a model needs. Two classes have one, by which the second is ahead."""
    return task.classes if task.classes > 2 else 1


def are_true(labels: Array, outputs: int) -> Array:
    """Mark the output that speaks for each row's class, if there is one: [rows, outputs]."""
    return labels[:, None] == (np.arange(outputs) if outputs > 1 else 1)


def descend(
    job: Job,
    training: Training,
    layout: Layout,
    steps: int,
    gradient_at: Callable[[Array, int], Array],
) -> Array:
    """Return a job's whole flat model after plain SGD in NumPy. No buffer changes.

    `gradient_at` takes the model and a step's number, and returns the gradient of that step's loss
    by the trained parameters. The decay, the pull, the offset and the radius are applied here.
    """
    model = job.model.astype(np.float64)
    trained, velocity = model[layout.trained], np.zeros(layout.trained.stop)
    vectors = model[layout.part("weights")].reshape(layout.vectors, -1)
    decay = training.weight_decay * _decays(layout) + job.proximal
    steady = steady_gradient(job, trained)
    for step, lr in enumerate(job.step_sizes(steps)):
        velocity *= training.momentum
        velocity += gradient_at(model, step) + decay * trained + steady
        trained -= lr * velocity
        if training.radius:
            for vector in vectors:
                vector /= max(1, float(np.linalg.norm(vector)) / training.radius)
    return model


def _decays(layout: Layout) -> Array:
    """Mark the trained parameters that are weights, and neither biases nor scales."""
    if layout.tensors:
        return layout.where(lambda tensor: len(tensor.shape) > 1)[layout.trained]
    return np.arange(layout.trained.stop) < layout.weights
