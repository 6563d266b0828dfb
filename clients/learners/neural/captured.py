"""Training large networks on a GPU: steps replayed as CUDA graphs, several jobs on own streams.

On a CPU there are no streams and nothing is captured, but all else is the same.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from clients.learners.neural.plain import Feed
from clients.learners.neural.replica import Replica, generator_of
from clients.protocol.arrays import Array
from clients.protocol.errors import Note, warning
from clients.protocol.job import Job
from clients.protocol.model import Task, Training

MOST_STREAMS = 8
MOST_GRAPHS = 2
"""For each stream: one for the full batch, and one for an epoch's last."""
STEPS_BEFORE_CAPTURE = 20
"""A capture costs some steps, and a real site starts anew with each message. So only a kind of
step that keeps coming is captured. The steps before it are its warm-up."""
_TOLERANCE = 0.05
"""At one precision, a replay differs from its step only by the order of cuDNN's sums."""

_Batch = tuple[Tensor, Tensor, Tensor | None]
_freed: Counter[int] = Counter()
"""How many graphs of each stream have been freed. Freeing one frees the stream's cuBLAS workspace,
which its other graphs still use (PyTorch issue 193402). Learners can share PyTorch's streams."""


def lower_precision(task: Task, device: torch.device) -> torch.dtype | None:
    """Return bfloat16 where the card has it. Its 8 bits would blur a number to be predicted."""
    # Before Ampere there is none, and float16 would need its loss scaled.
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native and task.classes else None


def can_capture(device: torch.device) -> bool:
    """Before PyTorch 2.12 all graphs share one dropout seed, and a failed capture lingers."""
    return device.type == "cpu" or torch.__version__ >= "2.12"


class _Stream:
    """One replica, with the stream that it works on and the steps that it has captured."""

    def __init__(self, replica: Replica, precision: torch.dtype | None) -> None:
        self.replica, self._precision = replica, precision
        self.graphs: dict[object, tuple[_Batch, Callable[[], None]]] = {}
        self.fault = ""
        self._taken: Counter[object] = Counter()
        self._stream = torch.cuda.Stream(replica.device) if replica.device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(replica.device))
        self._name, self._freed_before = self._stream.cuda_stream if self._stream else id(self), 0

    def context(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def step(self, job: Job, batch: _Batch) -> None:
        # A graph has all of these built in, and cannot repeat its dropout masks for `sharpness`.
        kind = (batch[0].shape, batch[0].dtype, job.lr, job.proximal, job.gradient_offset is None)
        if _freed[self._name] != self._freed_before:
            self._drop_graphs()
        if kind in self.graphs and not job.sharpness:
            slots, replay = self.graphs[kind]
            for slot, value in zip(slots, batch, strict=True):
                if slot is not None and value is not None:
                    slot.copy_(value)
            replay()
            return
        self._taken[kind] += 1
        if self._taken[kind] <= STEPS_BEFORE_CAPTURE or job.sharpness or self.fault:
            self.replica.step(*batch, self._precision)
            return
        del self._taken[kind]
        if len(self.graphs) == MOST_GRAPHS:
            self._drop_graphs()
        self._step_and_capture(
            kind, (batch[0], batch[1], None if batch[2] is None else batch[2].clone())
        )

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._freed_before = _freed[self._name]

    def _step_and_capture(self, kind: object, slots: _Batch) -> None:
        """Take the step eagerly, and keep its graph if a replay takes the same step."""
        state, generator = self.replica.state(), generator_of(self.replica.device)
        before, draws = _copies(state), generator.get_state()
        self.replica.step(*slots, self._precision)
        after = _copies(state)
        try:
            replay = self._capture(slots)
            _restore(state, before)
            generator.set_state(draws)
            replay()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.fault = f"failed ({str(error).splitlines()[0]})"
        else:
            count = len(self.replica.trained)
            moved, error_ = (_distance(after[:count], other[:count]) for other in (before, state))
            if error_ <= _TOLERANCE * moved:
                self.graphs[kind] = slots, replay
            elif moved < float("inf"):  # a run that has diverged says nothing about the graph
                self.fault = "differs from the eager one"
        _restore(state, after)

    def _capture(self, slots: _Batch) -> Callable[[], None]:
        """Return a function that takes a step on whatever the slots then hold."""
        step = partial(self.replica.step, *slots, self._precision)
        if self._stream is None:
            weakref.finalize(step, _freed.update, [self._name])
            return step
        gc.collect()  # an old graph that is freed during a capture would break it
        graph = torch.cuda.CUDAGraph()
        weakref.finalize(graph, _freed.update, [self._name])
        self.replica.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=self._stream):
            step()
        return graph.replay


class CapturedTrainer:
    """Trains up to `width` jobs at a time, a step of each in turn, so that streams overlap."""

    def __init__(
        self, new_replica: Callable[[], Replica], training: Training, precision: torch.dtype | None
    ) -> None:
        self._new_replica, self._training = new_replica, training
        self.width = MOST_STREAMS
        self.notes: list[Note] = []
        self._streams: list[_Stream] = []
        self.precision = precision

    def train(self, jobs: Sequence[Job]) -> list[Array]:
        """Return the trained models. If memory runs out, go on with half as many at a time."""
        models: list[Array] = []
        while group := jobs[len(models) : len(models) + self.width]:
            try:
                models += self._train_together(group)
            except torch.OutOfMemoryError:
                self._streams.clear()
                if len(group) == 1:
                    raise
                self.width = len(group) // 2
        return models

    def _train_together(self, jobs: Sequence[Job]) -> list[Array]:
        while len(self._streams) < len(jobs):
            self._streams.append(_Stream(self._new_replica(), self.precision))
        streams, feeds, models = self._streams[: len(jobs)], [], []
        for stream, job in zip(streams, jobs, strict=True):
            with stream.context():
                stream.replica.begin(job)
                feeds.append(Feed.of(job, self._training, stream.replica))
        for number in range(max(len(feed.batches) for feed in feeds)):
            for stream, job, feed in zip(streams, jobs, feeds, strict=True):
                if number < len(feed.batches):
                    with stream.context():
                        stream.step(job, feed.batch(number))
        for stream in streams:
            with stream.context():
                models.append(stream.replica.dump())
        if fault := next((stream.fault for stream in streams if stream.fault), ""):
            text = (
                f"the captured step {fault}. Steps run eagerly, with the same results but slower."
            )
            self.notes = [warning(text)]
        return models


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@torch.no_grad()
def _distance(these: list[Tensor], those: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() for a, b in zip(these, those, strict=True)]).norm())
