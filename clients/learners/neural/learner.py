"""A learner for any `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from clients.learners.allocator import keep_freed_memory
from clients.learners.base import SGD_KEYS, Batch, Learner, class_scores
from clients.learners.encoders import Raw
from clients.learners.neural.captured import CapturedTrainer, lower_precision
from clients.learners.neural.choice import choose_trainer
from clients.learners.neural.local import LocalRule, local_rule
from clients.learners.neural.plain import Trainer
from clients.learners.neural.replica import Replicas, generator_of
from clients.learners.neural.row_gradients import GradientsByRow
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, Note, RunError
from clients.protocol.job import Job, Shard
from clients.protocol.model import RowGradients, Task, Training
from clients.protocol.plugins import overrides

_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 400 << 20}
_TRY_CAPTURED = (
    "The module takes the plain step. trainer=captured may be faster, but has never run on a GPU, "
    "so check it first with `python -m experiments.gpu_check`."
)


def choose_device(name: str) -> torch.device:
    """Return the device that the key `device` means."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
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
        label_scaling: The units in which the module predicts a number, if not the label's own.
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
        label_scaling: Scaling | None = None,
    ) -> None:
        if training.augment and len(task.shape) != 3:
            raise InputError(
                f"augment=true crops images, and the rows have shape {task.shape}. Leave it out."
            )
        self._task, self._training = task, training
        self._device, self._label_scaling = choose_device(training.device), label_scaling
        on_gpu = self._device.type == "cuda"
        self.device = torch.cuda.get_device_name(self._device) if on_gpu else "cpu"
        if not on_gpu:
            keep_freed_memory()
        with self._guarded():
            self._replica = Replicas(build, task, training, self._device)
            self.has_pretrained_parts = self._replica.omits_trained_values
            self._plain = Trainer(self._replica(), training)
            self._check_outputs()
            self.trainer, self._stack = choose_trainer(self._replica, task, training, self._device)
        self._captured: CapturedTrainer | None = None
        if self.trainer == "captured":
            self._captured = CapturedTrainer(
                self._replica, training, lower_precision(task, self._device)
            )
        self.layout = replace(self._plain.replica.layout, omitted=self._replica.digest)
        self.batch_bytes = _BATCH_BYTES[self._device.type]
        rule = local_rule(training)
        self.gives_log_odds = bool(task.classes) and not overrides(rule, LocalRule, "loss")
        self.takes_plain_steps = isinstance(self._plain.replica.optimizer, torch.optim.SGD)
        self.scores_stacks = self._stack is not None
        self.joins_runs = self.trainer != "plain" and not reads_training
        # Once autograd has started an accelerator's threads, it refuses to work in a fork.
        self.survives_fork = not torch.accelerator.is_available()

    @torch.no_grad()
    def _check_outputs(self) -> None:
        replica, wanted = self._plain.replica, self._task.classes or 1
        replica.module.eval()
        try:
            outputs = replica.forward(
                torch.zeros((2, *self._task.shape), device=self._device)
            ).shape[1]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"model={self._training.model!r} fails on rows of shape {self._task.shape} "
                f"({error}). Build it from task.shape; images arrive as [rows, channels, "
                "height, width]. For token ids, give it family = Family(inputs='integers')."
            ) from None
        if outputs != wanted:
            raise InputError(
                f"model={self._training.model!r} has {outputs} outputs, and the task needs "
                f"{wanted}. Build it from task.classes."
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Restore the user's random state and settings, and explain running out of memory."""
        generators = {torch.default_generator, generator_of(self._device)}
        states = {generator: generator.get_state() for generator in generators}
        benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            yield
        except IndexError as error:
            if not self._task.integers:
                raise
            raise InputError(
                f"A token id is beyond the vocabulary of model={self._training.model!r} ({error}). "
                "Give the module's embedding a row for every id, or use the model's own tokenizer."
            ) from None
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(
                error
            ):
                raise
            raise RunError(
                f"{self.device} ran out of memory. Lower batch-size (now "
                f"{self._training.batch_size})."
            ) from None
        finally:
            torch.backends.cudnn.benchmark = benchmark
            for generator, state in states.items():
                generator.set_state(state)

    def initial(self, rng: np.random.Generator) -> Array:
        with self._guarded():  # on the CPU, so that every device starts from the same model
            return self._replica(int(rng.integers(1 << 62)), torch.device("cpu")).dump()

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        return iter(self._train(list(jobs)))

    def train_batch(self, batch: Batch) -> Array:
        return self._train(list(batch.jobs()))

    def _train(self, jobs: list[Job]) -> Array:
        if scaling := self._label_scaling:
            (mean,), (deviation,) = scaling.mean, scaling.deviation
            jobs = [
                replace(j, shard=Shard(j.shard.x, (j.shard.y - mean) / deviation)) for j in jobs
            ]
        with self._guarded():
            if self._stack and jobs:
                return self._stack.train(jobs)
            if self._captured:
                return np.array(self._captured.train(jobs), np.float64)
            return np.array([self._plain.train(job) for job in jobs], np.float64)

    @cached_property
    def _by_row(self) -> GradientsByRow:
        blank = torch.zeros((2, *self._task.shape), device=self._device)
        with self._guarded():
            return GradientsByRow(self._replica(), self._training, blank)

    @property
    def gradient_rows(self) -> int:  # type: ignore[override]
        return self._by_row.rows

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        if scaling := self._label_scaling:
            y = (y - scaling.mean[0]) / scaling.deviation[0]
        with self._guarded():
            return self._by_row(model, x, y, seed)

    def predict(self, models: Array, x: Array) -> Array:
        with self._guarded():
            outputs = (self._stack or self._plain).predict(models, x)
        if scaling := self._label_scaling:
            return outputs * scaling.deviation[0] + scaling.mean[0]
        return outputs

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        if not self._task.classes:
            return super().score(models, x, y)
        return class_scores(self.predict(models, x), y)

    @torch.no_grad()
    def calibrate(self, job: Job) -> Array:
        replica = self._plain.replica
        replica.load(job.model)
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        layers = replica.module.train().modules()  # a frozen one stays in evaluation mode
        norms = {m: m.momentum for m in layers if isinstance(m, kinds) and m.training}
        replica.module.eval()
        with self._guarded():
            rows = torch.tensor(job.shard.x, device=self._device)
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
            replica = self._replica(device=torch.device("cpu"))
        replica.load(model)
        return replica.module.eval(), self._label_scaling or Scaling()

    def take_notes(self) -> list[Note]:
        could_capture = self._device.type == "cuda" and not self._training.local
        if could_capture and (self._training.trainer, self.trainer) == ("auto", "plain"):
            return [Note(_TRY_CAPTURED)]
        return self._captured.notes if self._captured else []
