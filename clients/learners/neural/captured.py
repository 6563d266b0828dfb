"""Training large networks on a GPU: steps replayed as CUDA graphs, several jobs on own streams.

On a CPU there are no streams and nothing is captured, but all else is the same.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from clients.learners.neural.plain import StepRows, Trainer, feed
from clients.learners.neural.replica import Replica, assign, copies, generator_of
from clients.protocol.errors import warning
from clients.protocol.job import Job
from clients.protocol.model import Task

MOST_STREAMS = 8
MOST_GRAPHS = 2
"""For each stream: one for the full batch, and one for an epoch's last."""
STEPS_BEFORE_CAPTURE = 20
"""A capture costs some steps, and a real site starts anew with each message. So only a kind of
step that keeps coming is captured. The steps before it are its warm-up."""
_TOLERANCE = 0.05
"""At one precision, a replay differs from its step only by the order of cuDNN's sums."""

_freed: Counter[int] = Counter()
"""How many graphs of each stream have been freed. Freeing one frees the stream's cuBLAS workspace,
which its other graphs still use (PyTorch issue 193402). Learners can share PyTorch's streams."""


def lower_precision(task: Task, device: torch.device) -> torch.dtype | None:
    """Return bfloat16 where the card has it. Its 8 bits would blur a number to be predicted."""
    # Before Ampere there is none, and float16 would need its loss scaled.
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native and task.classes else None


class _Stream:
    """One replica, with the stream that it works on and the steps that it has captured."""

    def __init__(self, replica: Replica, precision: torch.dtype | None) -> None:
        self.replica, self._precision = replica, precision
        self.graphs: dict[object, tuple[StepRows, Callable[[], None]]] = {}
        self.fault = ""
        self._taken: Counter[object] = Counter()
        self._stream = torch.cuda.Stream(replica.device) if replica.device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(replica.device))
        self._name, self._freed_before = self._stream.cuda_stream if self._stream else id(self), 0

    def context(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def steps(self, job: Job) -> Iterator[bool]:
        """Train a job, and yield True after each step. Advance it only within `context`."""
        self.replica.begin(job)
        for batch in feed(job, self.replica):
            self._step(job, batch)
            yield True

    def _step(self, job: Job, batch: StepRows) -> None:
        x, y, moves = batch
        # A graph has all of these built in, and cannot repeat its dropout masks for `sharpness`.
        kind = (x.shape, x.dtype, job.lr, job.proximal, job.gradient_offset is None)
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
        self._step_and_capture(kind, (x, y, None if moves is None else moves.clone()))

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._freed_before = _freed[self._name]

    def _step_and_capture(self, kind: object, slots: StepRows) -> None:
        """Take the step eagerly, and keep its graph if a replay takes the same step."""
        state = self.replica.tensors + self.replica.optimizer_state()
        generator = generator_of(self.replica.device)
        before, draws = copies(state), generator.get_state()
        self.replica.step(*slots, self._precision)
        after = copies(state)
        try:
            replay = self._capture(slots)
            assign(state, before)
            generator.set_state(draws)
            replay()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.fault = f"failed ({str(error).splitlines()[0]})"
        else:
            count = len(self.replica.trained)
            moved, missed = (_distance(after[:count], other[:count]) for other in (before, state))
            if missed <= _TOLERANCE * moved:
                self.graphs[kind] = slots, replay
            elif moved < float("inf"):  # a run that has diverged says nothing about the graph
                self.fault = "differs from the eager one"
        assign(state, after)

    def _capture(self, slots: StepRows) -> Callable[[], None]:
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


class CapturedTrainer(Trainer):
    """Trains several jobs at a time, a step of each in turn, so that their streams overlap."""

    name = "captured"

    def __init__(
        self, replica: Replica, new_replica: Callable[[], Replica], precision: torch.dtype | None
    ) -> None:
        super().__init__(replica)
        self._new_replica, self._precision, self._width = new_replica, precision, MOST_STREAMS
        self._streams: list[_Stream] = []

    def trained(self, jobs: list[Job]) -> Iterator[tuple[list[int], Tensor]]:
        """If memory runs out, go on with half as many jobs at a time."""
        done = 0
        while group := jobs[done : done + self._width]:
            try:
                models = self._train_together(group)
            except torch.OutOfMemoryError:
                self._streams.clear()
                if len(group) == 1:
                    raise
                self._width = len(group) // 2
                continue
            yield list(range(done, done + len(group))), models
            done += len(group)

    def _train_together(self, jobs: list[Job]) -> Tensor:
        while len(self._streams) < len(jobs):
            self._streams.append(_Stream(self._new_replica(), self._precision))
        steps = {
            stream: stream.steps(job) for stream, job in zip(self._streams, jobs, strict=False)
        }
        self._wait()  # for whatever still reads the replicas
        is_busy = True
        while is_busy:
            is_busy = False
            for stream, remaining in steps.items():
                with stream.context():
                    is_busy |= next(remaining, False)
        self._wait()
        for stream in steps:
            if stream.fault:
                outcome = "Steps run eagerly, with the same results but slower."
                self.notes = [warning(f"the captured step {stream.fault}. {outcome}")]
        return torch.stack([stream.replica.flat() for stream in steps])

    def _wait(self) -> None:
        if self.replica.device.type == "cuda":
            torch.cuda.synchronize(self.replica.device)


@torch.no_grad()
def _distance(these: list[Tensor], those: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() for a, b in zip(these, those, strict=True)]).norm())
