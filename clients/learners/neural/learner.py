"""A learner for any `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import nn

from clients.learners.allocator import keep_freed_memory
from clients.learners.base import SGD_KEYS, Learner, class_margins
from clients.learners.encoders import Raw
from clients.learners.neural.replica import Replica, generator_of
from clients.learners.neural.trainers import (
    CapturedTrainer,
    Trainer,
    train_side_by_side,
)
from clients.protocol.errors import InputError, Note, RunError, warning
from clients.protocol.job import Job
from clients.protocol.specs import Array, Task, Training

MOST_TRAINERS = 16
_CHECKED_STEPS = 2
_CHECK_TOLERANCE = 0.35
"""bfloat16 moves a deep network's update by some of its length; a broken step moves it by all."""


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
        fast: Whether to try captured steps; by default on a GPU, unless the rule is the user's.
    """

    honours = SGD_KEYS | {"momentum", "local", "augment", "normalisation"}
    encoder = Raw()
    batch_bytes = 400 << 20

    def __init__(
        self,
        build: Callable[[], nn.Module],
        task: Task,
        training: Training,
        *,
        fast: bool | None = None,
    ) -> None:
        if training.augment and len(task.shape) != 3:
            raise InputError(
                f"augment=true crops images, and the rows have shape {task.shape}. Leave it out."
            )
        self._build, self._task, self._training = build, task, training
        self._device = choose_device(training.device)
        on_gpu = self._device.type == "cuda"
        self.device = torch.cuda.get_device_name(self._device) if on_gpu else "cpu"
        self._notes: list[Note] = []
        if not on_gpu:
            keep_freed_memory()
        with self._guarded():
            self._plain = Trainer(self._replica(), training)
            self._check_outputs()
        self.layout, self.tensors = self._plain.replica.layout, self._plain.replica.tensors
        self._wants_fast = on_gpu and not training.local if fast is None else fast
        self._fast: list[CapturedTrainer] = []
        self._free_bytes = self._trainer_bytes = 0

    def _replica(self, seed: int = 0, device: torch.device | None = None) -> Replica:
        torch.default_generator.manual_seed(seed)
        return Replica(self._build(), self._task, self._training, device or self._device)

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
        except RuntimeError as error:
            raise InputError(
                f"model={self._training.model!r} fails on rows of shape {self._task.shape} "
                f"({error}). Build it from task.shape; images arrive as [rows, channels, "
                "height, width]."
            ) from None
        if outputs != wanted:
            raise InputError(
                f"model={self._training.model!r} has {outputs} outputs, and the task needs "
                f"{wanted}. Build it from task.classes."
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Leave the user's random state as it was, and explain running out of memory."""
        generators = {torch.default_generator, generator_of(self._device)}
        states = {generator: generator.get_state() for generator in generators}
        try:
            yield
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
            for generator, state in states.items():
                generator.set_state(state)

    def initial(self, rng: np.random.Generator) -> Array:
        with self._guarded():  # on the CPU, so that every device starts from the same model
            return self._replica(int(rng.integers(1 << 62)), torch.device("cpu")).dump()

    def train(self, jobs: Iterable[Job]) -> Iterator[Array]:
        waiting = iter(jobs)
        while group := list(islice(waiting, MOST_TRAINERS if self._wants_fast else 1)):
            with self._guarded():
                models = self._train(group)
            yield from models

    def _train(self, jobs: list[Job]) -> list[Array]:
        # A captured step has one step size built in, and cannot repeat its dropout masks.
        if any(job.sharpness or job.lr != self._training.lr for job in jobs):
            return [model for job in jobs for model in train_side_by_side([self._plain], [job])]
        if self._wants_fast and not self._fast:
            self._try_fast_trainer(jobs[0])
        while self._fast and len(self._fast) < len(jobs) and self._has_room():
            self._fast.append(self._fast_trainer())
        trainers: list[Trainer] = [*self._fast] or [self._plain]
        groups = (jobs[at : at + len(trainers)] for at in range(0, len(jobs), len(trainers)))
        return [
            model for group in groups for model in train_side_by_side(trainers[: len(group)], group)
        ]

    def _fast_trainer(self) -> CapturedTrainer:
        # Before Ampere there is no bfloat16, and float16 would need its loss scaled.
        native = self._device.type == "cpu" or torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        return CapturedTrainer(self._replica(), self._training, torch.bfloat16 if native else None)

    def _has_room(self) -> bool:
        """Whether one more trainer fits in half of what the GPU had free before the first."""
        return (len(self._fast) + 1) * self._trainer_bytes <= self._free_bytes / 2

    def _try_fast_trainer(self, job: Job) -> None:
        """Adopt the fast step if it agrees with the plain one on a job's first steps."""
        steps = job.batches(self._training.epochs, self._training.batch_size)[:1] * _CHECKED_STEPS
        trial = replace(job, steps=steps)
        (plain,) = train_side_by_side([self._plain], [trial])
        self._free_bytes = self._gpu_free_bytes()
        try:
            trainer = self._fast_trainer()
            (fast,) = train_side_by_side([trainer], [trial])
            fault = self._disagreement(job.model, plain, fast)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            fault = f"failed ({str(error).splitlines()[0]})"
        if fault:
            self._wants_fast = False
            self._notes.append(
                warning(f"the fast training step {fault}, so the plain float32 step is used.")
            )
        else:
            self._fast, self._trainer_bytes = [trainer], self._free_bytes - self._gpu_free_bytes()

    def _gpu_free_bytes(self) -> int:
        if self._device.type != "cuda":
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def _disagreement(self, start: Array, plain: Array, fast: Array) -> str:
        for part in (self.layout.trained, self.layout.part("buffers")):
            size, error = (
                float(np.linalg.norm(plain[part] - other[part])) for other in (start, fast)
            )
            if not error <= _CHECK_TOLERANCE * size:
                return f"differs from the plain one by {error / max(size, 1e-30):.0%} of its update"
        return ""

    @torch.no_grad()
    def predict(self, models: Array, x: Array) -> Array:
        replica, outputs = self._plain.replica, []
        replica.module.eval()
        with self._guarded():
            # Small batches stay in a CPU's cache; a GPU needs large ones to be busy.
            size = 64 if self._device.type == "cpu" else max(self._training.batch_size, 512)
            batches = torch.tensor(x, device=self._device).split(size)
            for model in models:
                replica.load(model)
                outputs.append(
                    torch.cat([replica.forward(batch) for batch in batches]).cpu().numpy()
                )
        return np.array(outputs, np.float64)

    def score(self, models: Array, x: Array, y: Array) -> dict[str, Array]:
        if not self._task.classes:
            return super().score(models, x, y)
        outputs = self.predict(models, x)
        losses = -torch.from_numpy(outputs).log_softmax(2).numpy()[:, np.arange(len(y)), y]
        # An overflow is a divergence, and must not pass for a model that is merely wrong.
        risks = np.where(np.isfinite(losses), ~(class_margins(outputs, y) > 0), np.nan)
        return {"risk": risks, "loss": losses}

    @torch.no_grad()
    def calibrate(self, job: Job) -> Array:
        replica = self._plain.replica
        replica.load(job.model)
        replica.module.eval()
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        norms = {m: m.momentum for m in replica.module.modules() if isinstance(m, kinds)}
        with self._guarded():
            rows = torch.tensor(job.shard.x, device=self._device)
            # Batches of nearly one size, since each counts the same; one row has no variance.
            count = max(1, len(rows) // max(self._training.batch_size, 2))
            try:
                for norm in norms if len(rows) > 1 else ():
                    norm.train().reset_running_stats()
                    norm.momentum = None  # a plain mean over the batches
                for batch in rows.tensor_split(count):
                    replica.forward(batch)
            finally:
                for norm, momentum in norms.items():
                    norm.momentum = momentum
            return replica.dump()

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes
