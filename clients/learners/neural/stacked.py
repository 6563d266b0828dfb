"""SGD for many jobs in one step: each of the network's tensors gets a first axis, the job.

It is the same SGD as `Replica.step`, which is its reference. Where the gradient comes from is the
business of a `StackedNetwork`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from clients.learners.base import steady_gradient
from clients.learners.neural.plain import Trainer
from clients.learners.neural.replica import Replica, copies
from clients.learners.neural.stacked_rows import Step, batch_sizes, stacked_steps
from clients.learners.neural.tracing import Trace
from clients.protocol.arrays import Array
from clients.protocol.job import Job

Gradient: TypeAlias = list[Tensor | tuple[Tensor, Tensor]]
"""For each trained tensor its gradient [jobs, ...], or two stacks of matrices with that product."""
Slope: TypeAlias = Callable[[Tensor], Tensor]
"""From the outputs [jobs, rows, outputs] to the loss's derivative by them."""

_STEP_VALUES = {"cpu": 1 << 20, "cuda": 1 << 28}
"""How many numbers a step may touch: on a CPU, what stays in its cache."""
_FED_VALUES = {"cpu": 1 << 23, "cuda": 1 << 28}
"""How many numbers a group's shards and the plan of its batches may take up."""


class StackedNetwork(Protocol):
    """`tensors` are the network's, each [jobs, ...], and `x` is [jobs, rows, ...], scaled."""

    def outputs(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        """Return [jobs, rows, outputs], as in an evaluation."""

    def gradient(
        self, tensors: list[Tensor], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> Gradient:
        """Return the gradient, given each dropout's mask. Normalisation statistics move."""


@dataclass
class _Update:
    """How one trained tensor moves in a step. Every field is [jobs, ...].

    Weight decay, the proximal pull and the offset together add `decay * value + constant` to the
    gradient. Without momentum there is no `velocity`, all terms already carry the factor -lr, and
    they are added straight to the value.
    """

    value: Tensor
    velocity: Tensor | None
    minus_lr: Tensor
    decay: Tensor | None
    constant: Tensor | None

    def first(self, jobs: int) -> "_Update":
        """Return the update of the first jobs, which moves the same memory."""
        return type(self)(*(None if t is None else t[:jobs] for t in vars(self).values()))  # type: ignore[arg-type]

    def apply(self, gradient: Tensor | tuple[Tensor, Tensor], momentum: float, step: int) -> None:
        total = self.value if self.velocity is None else self.velocity.mul_(momentum)
        if self.decay is not None:
            total.addcmul_(self.value, self.decay)
        if self.constant is not None:
            total.add_(self.constant)
        if isinstance(gradient, tuple):
            total.baddbmm_(*gradient)
        else:
            total.add_(gradient)
        if self.velocity is not None:
            self.value.addcmul_(self.velocity, self.minus_lr)


@dataclass
class _AdamUpdate(_Update):
    """Adam with PyTorch's defaults. `velocity` is the first moment. AdamW has a `shrinkage`."""

    squares: Tensor
    shrinkage: Tensor | None

    def apply(self, gradient: Tensor | tuple[Tensor, Tensor], momentum: float, step: int) -> None:
        assert self.velocity is not None
        total = torch.bmm(*gradient) if isinstance(gradient, tuple) else gradient
        if self.decay is not None:
            total = total.addcmul(self.value, self.decay)
        if self.constant is not None:
            total = total + self.constant
        if self.shrinkage is not None:
            self.value.mul_(self.shrinkage)
        self.velocity.lerp_(total, 0.1)
        self.squares.mul_(0.999).addcmul_(total, total, value=0.001)
        size = (self.squares / (1 - 0.999**step)).sqrt_().add_(1e-8)
        self.value.addcmul_(self.velocity / size, self.minus_lr / (1 - 0.9**step))


@dataclass
class StackTrainer(Trainer):
    """Trains and scores stacks of models.

    Attributes:
        replica: Says what the tensors are, and scales the rows.
        trace: A pass in training, for its dropouts and its size.
        pads: Whether a short batch may be filled up with rows that count for nothing.
    """

    replica: Replica
    network: StackedNetwork
    trace: Trace
    pads: bool
    name: str

    @torch.no_grad()
    def trained(self, jobs: list[Job]) -> Iterator[tuple[list[int], Tensor]]:
        for group in self._groups(jobs):
            tensors = self._train([jobs[at] for at in group])
            yield group, torch.cat([tensor.reshape(len(group), -1) for tensor in tensors], dim=1)

    def _groups(self, jobs: list[Job]) -> Iterator[list[int]]:
        """Yield the jobs that step together, those with the most steps first."""
        kind, row_values = self.replica.device.type, self.trace.values_per_row
        sizes = [batch_sizes(job, self.replica.training) for job in jobs]
        # A sharpness-aware step is twice the work, so other jobs stay out of its group.
        is_sharp = [bool(job.sharpness) for job in jobs]
        order = sorted(range(len(jobs)), key=lambda at: (is_sharp[at], -len(sizes[at]), sizes[at]))
        for _, alike in groupby(order, lambda at: (is_sharp[at], self.pads or sizes[at])):
            left = list(alike)
            while left:
                largest = left[0]
                batch = max(sizes[largest], default=1)
                step = self.replica.layout.size + batch * row_values
                fed = jobs[largest].shard.x.size + 8 * batch * len(sizes[largest])
                room = max(1, min(_STEP_VALUES[kind] // step, _FED_VALUES[kind] // fed))
                yield left[:room]
                del left[:room]

    def _train(self, jobs: list[Job]) -> list[Tensor]:
        training = self.replica.training
        has_velocity = training.momentum or training.optimizer != "sgd"
        scale = np.array([1.0 if has_velocity else -job.lr for job in jobs])
        # The gradient comes multiplied by `scale`, whose sign must not turn the ascent round.
        radius = np.array([job.sharpness for job in jobs]) * np.sign(scale)
        is_sharp = radius.any()
        tensors = self.replica.unflatten([job.model for job in jobs], self.replica.tensors)
        busy, updates = tensors, list(self._updates(jobs, tensors, scale))
        steps = stacked_steps(jobs, self.replica, self.trace.dropouts, scale)
        for number, step in enumerate(steps, 1):
            count = step.x.shape[0]
            if count < busy[0].shape[0]:  # the last jobs have taken all their steps
                busy, updates = [t[:count] for t in busy], [u.first(count) for u in updates]
            at = self._climbed(busy, step, radius[:count]) if is_sharp else busy
            gradient = self.network.gradient(at, step.x, step.masks, step.slope_at)
            for update, term in zip(updates, gradient, strict=True):
                update.apply(term, training.momentum, number)
        return tensors

    def _updates(self, jobs: list[Job], tensors: list[Tensor], scale: Array) -> Iterator[_Update]:
        """Yield how each trained tensor moves, where every term is multiplied by `scale`."""
        replica, training = self.replica, self.replica.training
        proximal = np.array([job.proximal for job in jobs])
        constants: Sequence[Tensor | None] = [None] * len(replica.trained)
        if any(job.proximal or job.gradient_offset is not None for job in jobs):
            trained = replica.layout.trained
            terms = [steady_gradient(job, job.model[trained]) for job in jobs]
            constants = replica.unflatten(scale[:, None] * terms, replica.trained)
        for value, constant in zip(tensors, constants, strict=False):
            minus_lr = _by_job([-job.lr for job in jobs], value)
            penalty = training.weight_decay if value.ndim > 2 else 0.0
            rate = proximal if training.optimizer == "adamw" else proximal + penalty
            decay = _by_job(scale * rate, value) if rate.any() else None
            if training.optimizer == "sgd":
                velocity = torch.zeros_like(value) if training.momentum else None
                yield _Update(value, velocity, minus_lr, decay, constant)
            else:
                velocity, squares = torch.zeros_like(value), torch.zeros_like(value)
                shrinkage = 1 + penalty * minus_lr if training.optimizer == "adamw" else None
                yield _AdamUpdate(value, velocity, minus_lr, decay, constant, squares, shrinkage)

    def _climbed(self, tensors: list[Tensor], step: Step, radius: Array) -> list[Tensor]:
        """Return copies of the tensors, moved by each job's `radius` along the step's gradient."""
        terms = self.network.gradient(tensors, step.x, step.masks, step.slope_at)
        squares = torch.stack([_squared_length(term) for term in terms]).sum(0)
        factor = torch.where(squares > 0, _by_job(radius, squares) * squares.rsqrt(), 0.0)
        moved = [
            torch.baddbmm(tensor, term[0] * _by_job(factor, tensor), term[1])
            if isinstance(term, tuple)
            else torch.addcmul(tensor, term, _by_job(factor, tensor))
            for tensor, term in zip(tensors, terms, strict=False)
        ]
        return moved + copies(tensors[len(moved) :])

    @torch.no_grad()
    def predict(self, models: Array, x: Array) -> Array:
        replica = self.replica
        rows = max(256, _STEP_VALUES[replica.device.type] // self.trace.values_per_row)
        batches = [replica.inputs(batch).contiguous() for batch in replica.upload(x).split(rows)]
        width, outputs = max(1, rows // len(x)), []
        for first in range(0, len(models), width):
            tensors = replica.unflatten(models[first : first + width], replica.tensors)
            for_each = [batch.expand(len(tensors[0]), *batch.shape) for batch in batches]
            outputs.append(torch.cat([self.network.outputs(tensors, b) for b in for_each], dim=1))
        return torch.cat(outputs).cpu().double().numpy()


def _by_job(values: list[float] | Array | Tensor, like: Tensor) -> Tensor:
    """Return a number for each job, in a form that multiplies a tensor [jobs, ...]."""
    column = torch.as_tensor(values, dtype=torch.float32, device=like.device)
    return column.reshape(-1, *[1] * (like.ndim - 1))


def _squared_length(term: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Return each job's sum of squares of a gradient, [jobs]."""
    if isinstance(term, tuple):
        left, right = term
        outputs, rows, inputs = *left.shape[1:], right.shape[2]
        if rows * (outputs + inputs) < outputs * inputs:  # |AB|² = <AᵀA, BBᵀ> is then cheaper
            return (torch.bmm(left.mT, left) * torch.bmm(right, right.mT)).sum((1, 2))
        term = torch.bmm(left, right)
    return term.square().reshape(len(term), -1).sum(1)
