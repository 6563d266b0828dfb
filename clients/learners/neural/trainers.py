"""Training jobs on replicas: plainly, or side by side as captured steps in mixed precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from clients.learners.neural.inputs import draw_moves
from clients.learners.neural.replica import Replica, generator_of
from clients.protocol.job import Job
from clients.protocol.specs import Array, Training

_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Feed:
    """A job's shard and batches on the device. Nothing more is copied while it trains."""

    x: Tensor
    y: Tensor
    batches: tuple[Tensor, ...]
    seeds: list[int]

    @classmethod
    def of(cls, job: Job, training: Training, device: torch.device) -> "Feed":
        """Each batch is [rows, 4]: a row of the shard and its moves, drawn by the step's number."""
        batches = job.batches(training.epochs, training.batch_size)
        rngs = [
            np.random.default_rng((job.seed, job.first_step + at)) for at in range(len(batches))
        ]
        seeds = [int(rng.integers(1 << 62)) for rng in rngs]
        plans = [
            np.column_stack([b, draw_moves(rng, len(b))])
            for b, rng in zip(batches, rngs, strict=True)
        ]
        labels = job.shard.y.astype(np.float32 if job.shard.y.dtype.kind == "f" else np.int64)
        x, y, plan = (
            torch.tensor(a, device=device) for a in (job.shard.x, labels, np.concatenate(plans))
        )
        return cls(x, y, plan.split([len(batch) for batch in batches]), seeds)


class Trainer:
    """Trains one job at a time in float32, one operation after another."""

    precision: torch.dtype | None = None

    def __init__(self, replica: Replica, training: Training) -> None:
        self.replica, self._training = replica, training

    def context(self) -> AbstractContextManager[object]:
        """Where this trainer's operations are queued."""
        return nullcontext()

    def begin(self, job: Job) -> Feed:
        """Load a job."""
        self.replica.begin(job)
        return Feed.of(job, self._training, self.replica.device)

    def step(self, feed: Feed, number: int) -> None:
        """Take one of the job's steps."""
        generator_of(self.replica.device).manual_seed(feed.seeds[number])
        plan = feed.batches[number]
        self._step(feed.x[plan[:, 0]], feed.y[plan[:, 0]], plan[:, 1:])

    def _step(self, x: Tensor, y: Tensor, moves: Tensor) -> None:
        self._eager_step(x, y, moves)

    def _eager_step(self, x: Tensor, y: Tensor, moves: Tensor) -> None:
        # One row has no variance, so its flat features are normalised as in an evaluation.
        frozen = (
            [m for m in self.replica.module.modules() if isinstance(m, nn.BatchNorm1d)]
            if len(y) == 1
            else []
        )
        for module in frozen:
            module.eval()
        self.replica.step(x, y, moves if self._training.augment else None, self.precision)
        for module in frozen:
            module.train()


class CapturedTrainer(Trainer):
    """Trains in bfloat16 on a stream of its own, replaying one captured step for each batch size.

    On a CPU there are no streams and nothing is captured, but all else is the same.
    """

    def __init__(self, replica: Replica, training: Training, precision: torch.dtype | None) -> None:
        super().__init__(replica, training)
        self.precision = precision
        self._stream = torch.cuda.Stream(replica.device) if replica.device.type == "cuda" else None
        self._captured: dict[object, tuple[list[Tensor], Callable[[], None]]] = {}

    def context(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def begin(self, job: Job) -> Feed:
        feed = Feed.of(job, self._training, self.replica.device)
        self._terms = job.proximal, job.gradient_offset is None  # a capture has these built in
        for plan in {len(batch): batch for batch in feed.batches}.values():
            if (key := (len(plan), feed.x.dtype, self._terms)) not in self._captured:
                slots = [feed.x[plan[:, 0]], feed.y[plan[:, 0]], plan[:, 1:].clone()]
                self.replica.begin(job, in_place=True)
                self._captured[key] = slots, self._capture(slots)
        self.replica.begin(job, in_place=True)  # undoes the steps of the warm-up
        return feed

    def _capture(self, slots: list[Tensor]) -> Callable[[], None]:
        """Return a function that takes a step on whatever the slots then hold."""

        def step() -> None:
            self._eager_step(*slots)

        for _ in range(_WARM_UP_STEPS):  # creates the momentum, and lets cuDNN choose its kernels
            step()
        if self._stream is None:
            return step
        graph = torch.cuda.CUDAGraph()
        self.replica.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=self._stream):
            step()
        return graph.replay

    def _step(self, x: Tensor, y: Tensor, moves: Tensor) -> None:
        slots, replay = self._captured[len(y), x.dtype, self._terms]
        for slot, value in zip(slots, (x, y, moves), strict=True):
            slot.copy_(value)
        replay()


def train_side_by_side(trainers: Sequence[Trainer], jobs: Sequence[Job]) -> Iterator[Array]:
    """Train a job on each trainer, a step of each in turn, so that their streams overlap."""
    feeds = []
    for trainer, job in zip(trainers, jobs, strict=True):
        with trainer.context():
            feeds.append(trainer.begin(job))
    for numbers in zip_longest(*(range(len(feed.batches)) for feed in feeds)):
        for trainer, feed, number in zip(trainers, feeds, numbers, strict=True):
            if number is not None:
                with trainer.context():
                    trainer.step(feed, number)
    for trainer in trainers:
        with trainer.context():
            model = trainer.replica.dump()
        yield model
