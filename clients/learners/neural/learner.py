"""A learner for any `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from clients.learners.allocator import keep_freed_memory
from clients.learners.base import (
    SGD_KEYS,
    Batch,
    Learner,
    in_label_units,
    scores_of,
    standardised,
)
from clients.learners.encoders import Raw
from clients.learners.neural import frozen
from clients.learners.neural.choice import choose_trainer
from clients.learners.neural.local import LocalRule
from clients.learners.neural.plain import Trainer
from clients.learners.neural.replica import CPU, Replica, new_module
from clients.learners.neural.row_gradients import GradientsByRow
from clients.learners.neural.stacked import StackTrainer
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, Note, RunError
from clients.protocol.job import Job, Shard
from clients.protocol.model import RowGradients, Task, Training
from clients.protocol.plugins import overrides

_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 400 << 20}
_MEMORY_MARGIN = 3
"""A study scores larger batches than the timing does, and holds its runs' sums."""
_CONTEXT_BYTES = 1 << 30
"""What CUDA and its libraries may take in each process, beside PyTorch's tensors."""
_TRY_CAPTURED = (
    "The module takes the plain step, which may leave the GPU mostly idle. With --engine ray "
    "several nodes share it, and trainer=captured replays steps. Neither has been timed on a GPU: "
    "`python -m experiments.gpu_check` checks and times both."
)


def choose_device(name: str) -> torch.device:
    """Return the device that the key `device` means."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name in ("cpu", "auto") and not count:
        return CPU
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise InputError(
            f"device={name!r}, but PyTorch {torch.__version__} finds {count} GPU(s) on this node. "
            "Set device=cpu, or check the driver and that the node was given a GPU."
        )
    return torch.device("cuda", index)


class NetworkLearner(Learner):
    """Trains the module that `build` returns. Rows reach the device as they are stored.

    Args:
        reads_training: Whether `build` may give another module for another `lr` or `proximal`.
        label_scaling: The units in which the module predicts a number; by default the label's own.
    """

    honours = SGD_KEYS | {
        "momentum",
        "optimizer",
        "local",
        "augment",
        "normalisation",
        "trainer",
        "class-weight",
    }
    encoder = Raw()
    fetch_cost = 0.25

    def __init__(
        self,
        build: Callable[[], nn.Module],
        task: Task,
        training: Training,
        *,
        reads_training: bool = True,
        label_scaling: Scaling = Scaling(),
    ) -> None:
        if training.augment and len(task.shape) != 3:
            raise InputError(
                f"augment=true crops images, and the rows have shape {task.shape}. Leave it out."
            )
        self._task, self._training = task, training
        self._device, self._label_scaling = choose_device(training.device), label_scaling
        self._gpus = [self._device] if self._device.type == "cuda" else []
        if self._gpus:
            self.device = torch.cuda.get_device_name(self._device)
        else:
            keep_freed_memory()
        with self._guarded():
            omitted = {}
            if training.omits_frozen_layers:
                omitted = frozen.made_alike(partial(new_module, build, task))
            # This holds no learner, so a trainer that keeps it is freed with the learner.
            self._new_replica = partial(
                Replica, build, task, training, frozenset(omitted), device=self._device
            )
            self._replica = self._new_replica()
            self._check_outputs()
            self._trainer = choose_trainer(Trainer(self._replica), self._new_replica, task)
        self.trainer = self._trainer.name
        self.layout = replace(self._replica.layout, omitted=frozen.digest(omitted))
        self.has_pretrained_parts = any(t.min() < t.max() for t in omitted.values() if t.numel())
        self.batch_bytes = _BATCH_BYTES[self._device.type]
        self.gives_log_odds = bool(task.classes) and not overrides(
            self._replica.rule, LocalRule, "loss"
        )
        self.takes_plain_steps = isinstance(self._replica.optimizer, torch.optim.SGD)
        self.scores_stacks = isinstance(self._trainer, StackTrainer)
        self.joins_runs = self.trainer != "plain" and not reads_training
        # Once autograd has started an accelerator's threads, it refuses to work in a fork.
        self.survives_fork = not torch.accelerator.is_available()

    @torch.no_grad()
    def _check_outputs(self) -> None:
        replica, wanted = self._replica, self._task.classes or 1
        replica.module.eval()
        try:
            outputs = replica.forward(replica.inputs.blank).shape[1]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"model={self._training.model!r} fails on rows of shape {self._task.shape} "
                f"({error}). Build it from task.shape; images arrive as [rows, channels, "
                "height, width] in float32. For token ids, give it family = "
                "Family(inputs='integers')."
            ) from None
        if outputs != wanted:
            raise InputError(
                f"model={self._training.model!r} has {outputs} outputs, and the task needs "
                f"{wanted}. Give it one output for each class in the data, which task.classes "
                "counts, or one for a number."
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Restore the user's random state and settings, and explain running out of memory."""
        benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.random.fork_rng(self._gpus):
                yield
        except IndexError as error:
            if not self._task.integers:
                raise
            raise InputError(
                f"A token id is beyond the vocabulary of model={self._training.model!r} ({error}). "
                "Give the module's embedding a row for every id, or use the model's own tokenizer."
            ) from None
        except RuntimeError as error:
            is_cpu_full = "can't allocate memory" in str(error)
            if not (is_cpu_full or isinstance(error, torch.OutOfMemoryError)):
                raise
            raise RunError(
                f"{self.device} ran out of memory. Lower batch-size (now "
                f"{self._training.batch_size})."
            ) from None
        finally:
            torch.backends.cudnn.benchmark = benchmark

    def initial(self, rng: np.random.Generator) -> Array:
        with self._guarded():  # on the CPU, so that every device starts from the same model
            return self._new_replica(device=CPU, seed=int(rng.integers(1 << 62))).dump()

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return iter(self._train(jobs))

    def train_batch(self, batch: Batch) -> Array:
        return self._train(batch.jobs())

    def sum_trained(self, batch: Batch, weights: Array) -> Array:
        # Only a user's local rule could write to a job's model.
        jobs = batch.jobs() if self._training.local else batch.make_jobs(batch.shards())
        return self.sum_of(jobs, batch.runs.searchsorted(batch.pairs[:, 0]), weights)

    def sum_of(self, jobs: Iterable[Job], runs: Array, weights: Array) -> Array:
        """Train jobs, and return the weighted sum of each run's models. `runs` counts from 0."""
        with self._guarded():
            return self._trainer.sum_trained(self._in_its_units(jobs), runs, weights)

    def _train(self, jobs: Iterable[Job]) -> Array:
        own = self._in_its_units(jobs)
        with self._guarded():
            return self._trainer.train(own)

    def _in_its_units(self, jobs: Iterable[Job]) -> list[Job]:
        if self._label_scaling == Scaling():
            return list(jobs)
        return [replace(job, shard=Shard(job.shard.x, self._labels(job.shard.y))) for job in jobs]

    def _labels(self, y: Array) -> Array:
        return y if self._task.classes else standardised(y, self._label_scaling)

    @cached_property
    def _by_row(self) -> GradientsByRow:
        with self._guarded():
            return GradientsByRow(self._new_replica())

    @property
    def gradient_rows(self) -> int:  # type: ignore[override]
        return self._by_row.rows

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        with self._guarded():
            return self._by_row(model, x, self._labels(y), seed)

    def predict(self, models: Array, x: Array) -> Array:
        with self._guarded():
            outputs = self._trainer.predict(models, x)
        return outputs if self._task.classes else in_label_units(outputs, self._label_scaling)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        return scores_of(self.predict(models, x), y)

    @torch.no_grad()
    def calibrate(self, job: Job) -> Array:
        replica = self._replica
        replica.load(job.model)
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        layers = replica.module.train().modules()  # a frozen one stays in evaluation mode
        norms = {m: m.momentum for m in layers if isinstance(m, kinds) and m.training}
        replica.module.eval()
        with self._guarded():
            rows = replica.upload(job.shard.x)
            # Batches of nearly one size, since each counts the same; one row has no variance.
            count = max(1, len(rows) // max(self._training.batch_size, 2))
            try:
                if len(rows) > 1:
                    for norm in norms:
                        norm.train().reset_running_stats()
                        norm.momentum = None  # a plain mean over the batches
                for batch in rows.tensor_split(count):
                    replica.forward(batch)
            finally:
                for norm, momentum in norms.items():
                    norm.momentum = momentum
            return replica.dump()

    def module_of(self, model: Array) -> tuple[nn.Module, Scaling]:
        """Return a module on the CPU that has this model, and the units in which it predicts."""
        with self._guarded():
            replica = self._new_replica(device=CPU)
        replica.load(model)
        return replica.module.eval(), self._label_scaling

    def copies_that_fit(self) -> int:
        if not self._gpus or self.trainer != "plain":  # the others fill a card by themselves
            return 1
        torch.cuda.empty_cache()
        peak = torch.cuda.max_memory_reserved(self._device)
        free, _ = torch.cuda.mem_get_info(self._device)
        return max(1, free // (_MEMORY_MARGIN * peak + _CONTEXT_BYTES))

    def take_notes(self) -> Sequence[Note]:
        could_capture = self._gpus and not self._training.local
        if could_capture and (self._training.trainer, self.trainer) == ("auto", "plain"):
            return [Note(_TRY_CAPTURED)]
        return list(self._trainer.notes)
