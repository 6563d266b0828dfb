"""One client's training in one round of one run, as learners and algorithms see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np

from clients.protocol.arrays import Array, Arrays, group_means
from clients.protocol.errors import InputError
from clients.protocol.model import Layout, Task


class Shard:
    """A read-only copy of one shard: encoded inputs `x` [rows, ...] and labels `y` [rows].

    Runs that train on the same shard get the same object. `gram` is x @ x.T, if the learner
    `wants_gram` and the node has it at hand.
    """

    def __init__(self, x: Array, y: Array, gram: Array | None = None) -> None:
        self.x, self.y, self.gram = x, y, gram


class Scorer(Protocol):
    """The part of a `Learner` that a hook can use."""

    def predict(self, models: Array, x: Array) -> Array: ...

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]: ...


def _not_now(job: "Job") -> Array:
    raise InputError("job.train can be called only in an algorithm's `finish`. Call it there.")


@dataclass(slots=True)
class Job:
    """One client's training in one round of one run.

    Attributes:
        model: [layout.size], the whole flat model to start from; the job's own copy.
        shard: The only rows that the job may use.
        seed: The source of all its randomness.
        client_rows: The size of all the client's shards together; in groups, if there are any.
        steps: Under the `steps` schedule, the shard's rows in each step. Use `batches`.
        first_step: Under the `steps` schedule, how many steps the client has taken before.
        lr: This round's step size; the mean one, if it falls by `lr_ratio` within the round.
        step_count: How many local steps the job will take. If a hook sets it, the job stops
            early or goes through the shard again.
        client, round: The client's name, and the round, counted from 1.
        start: [trained parameters], the global model; read-only.
        received: What the algorithm's `broadcast` returned; read-only.
        state: What its `finish` kept at this client's last visit; empty at first.
        gradient_offset: [trained parameters]. If set, it is added to every step's gradient.
        proximal: The weight μ of the pull μ/2 |w - w₀|² towards the job's first model.
        sharpness: The radius ρ within which a step takes its gradient at the worst point.
        momentum: That of the local steps; read-only.
        class_weights: Under the key `class-weight`. `batches` repeats rows by `row_weights`.
        groups: Under `group-column`, the size of each of the shard's groups, in their order.
        is_masked: Whether the server reads only the total of what the clients send.
        batch_size: The key of that name; read-only.
        train: In `finish`, trains a further job and returns its whole flat model.
    """

    model: Array
    shard: Shard
    seed: int
    client_rows: int
    steps: list[Array] | None = None
    first_step: int = 0
    lr: float = 0.01
    lr_ratio: float = 1.0
    step_count: int = 0
    client: str = ""
    round: int = 1
    layout: Layout = field(default_factory=lambda: Layout(0))
    start: Array = field(default_factory=lambda: np.zeros(0))
    received: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)
    gradient_offset: Array | None = None
    proximal: float = 0.0
    sharpness: float = 0.0
    momentum: float = 0.0
    class_weights: tuple[float, ...] = ()
    task: Task = field(default_factory=lambda: Task((), 0))
    groups: Array | None = None
    is_masked: bool = False
    batch_size: int = 1
    train: Callable[["Job"], Array] = field(default=_not_now, repr=False)
    _scorer: Scorer | None = field(default=None, repr=False)

    @property
    def row_weights(self) -> Array:
        """Each row's weight in the loss, [rows]: its class's, over the size of its group."""
        return weights_of_rows(self.shard.y, self.groups, self.class_weights)

    def predict(self, model: Array) -> Array:
        """Return a model's outputs on the shard, [rows, outputs].

        `model` has the trained parameters, or is a whole flat model.
        """
        return self._learner.predict(self._whole(model), self.shard.x)[0]

    def loss(self, model: Array) -> float:
        """Return a model's mean loss on the shard, without any penalty.

        That is the hinge loss, the cross-entropy or the squared error. For a learner whose `score`
        has no 'loss', it is the risk. A group counts once.
        """
        scores = self._learner.score(self._whole(model), self.shard.x, self.shard.y)
        (losses,) = scores.get("loss", scores["risk"])
        return float(group_means(losses, self.groups).mean(dtype=float))

    @property
    def _learner(self) -> Scorer:
        if self._scorer is None:
            raise InputError(
                "job.loss and job.predict are for an algorithm's hooks. Call them there."
            )
        return self._scorer

    def _whole(self, model: Array) -> Array:
        """Return [1, layout.size], with the job's own buffers if the model brings none."""
        if np.shape(model) not in (self.start.shape, self.model.shape):
            raise InputError(
                f"job.loss and job.predict got a model of shape {np.shape(model)}. Give one of "
                f"shape {self.start.shape}, as job.start has."
            )
        whole = np.array([self.model], np.float32)
        whole[0, : len(model)] = model
        return whole

    @property
    def effective_steps(self) -> float:
        """How far a constant gradient would move the model, in plain steps.

        It is `step_count`, lengthened by momentum and shortened by the proximal pull.
        """
        return _distance(self.step_count, self.momentum, self.lr * self.proximal)

    def step_sizes(self, count: int) -> Array:
        """Return the size of each of `count` steps. They fall by `lr_ratio`, with the mean `lr`."""
        falling = self.lr_ratio ** (np.arange(count) / count)
        return falling * (self.lr / falling.mean())

    def batches(self, epochs: int, batch_size: int) -> list[Array]:
        """Return the shard's rows in each step: the schedule's, or else reshuffled epochs."""
        if self.steps is not None:
            return self.steps
        firsts = range(0, len(self.shard.y), batch_size)
        return [order[at : at + batch_size] for order in self.orders(epochs) for at in firsts]

    def orders(self, epochs: int) -> list[Array]:
        """Return the order of the shard's rows in each epoch."""
        rng = np.random.default_rng(self.seed)
        return [rng.permutation(len(self.shard.y)) for _ in range(epochs)]


def weights_of_rows(labels: Array, groups: Array | None, class_weights: tuple[float, ...]) -> Array:
    """Return each row's class weight, divided by the size of its group.

    A patient then counts once in the training however many visits there are, as in every figure.
    """
    weights = np.array(class_weights)[labels] if class_weights else np.ones(len(labels))
    return weights if groups is None else weights / np.repeat(groups, groups)


@lru_cache(maxsize=1024)
def _distance(steps: int, momentum: float, pull: float) -> float:
    if not (momentum or pull):
        return steps
    velocity = distance = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1 - pull * distance
        distance += velocity
    return distance
