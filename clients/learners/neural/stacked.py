"""SGD for many jobs in one step: each of the network's tensors gets a first axis, the job.

It is the same SGD as `Replica.step`, which is its reference. Where the gradient comes from is the
business of a `StackedNetwork`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from clients.learners.neural.replica import Replica
from clients.learners.neural.stacked_rows import StackedRows, Step, batch_sizes
from clients.learners.neural.tracing import Trace
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Training

Gradient: TypeAlias = list[Tensor | tuple[Tensor, Tensor]]
"""For each trained tensor its gradient [jobs, ...], or two stacks of matrices with that product."""
Slope: TypeAlias = Callable[[Tensor], Tensor]
"""From the outputs [jobs, rows, outputs] to the loss's derivative by them."""

_STEP_VALUES = {"cpu": 1 << 20, "cuda": 1 << 28}
"""How many numbers a step may touch: on a CPU, what stays in its cache."""
_FED_VALUES = {"cpu": 1 << 23, "cuda": 1 << 28}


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


class StackTrainer:
    """Trains and scores stacks of models.

    Args:
        replica: Says what the tensors are, and scales the rows.
        trace: A pass in training, for its dropouts and its size.
        pads: Whether a short batch may be filled up with rows that count for nothing.
    """

    def __init__(
        self,
        network: StackedNetwork,
        replica: Replica,
        training: Training,
        trace: Trace,
        *,
        pads: bool,
    ) -> None:
        self._network, self._replica, self._training = network, replica, training
        self._dropouts, self._pads = [call for call in trace.calls if call.drops], pads
        self._row_values = trace.values_per_row
        self._has_velocity = bool(training.momentum) or training.optimizer != "sgd"

    @torch.no_grad()
    def train(self, jobs: Sequence[Job]) -> Array:
        """Return the trained models, [jobs, parameters]."""
        models = np.empty((len(jobs), self._replica.layout.size))
        for group in self._groups(jobs):
            trained = self._train([jobs[at] for at in group])
            flat = torch.cat([tensor.reshape(len(group), -1) for tensor in trained], dim=1)
            models[group] = flat.cpu().numpy()
        return models

    def _groups(self, jobs: Sequence[Job]) -> Iterator[list[int]]:
        """Yield the jobs that step together, those with the most steps first."""
        kind, sizes = self._replica.device.type, [batch_sizes(job, self._training) for job in jobs]
        group: list[int] = []
        room = 0
        # A sharpness-aware step is twice the work, so other jobs stay out of its group.
        is_sharp = [bool(job.sharpness) for job in jobs]
        order = sorted(range(len(jobs)), key=lambda at: (is_sharp[at], -len(sizes[at]), sizes[at]))
        for at in order:
            if group:
                fits = len(group) < room and (self._pads or sizes[at] == sizes[group[0]])
                if not fits or is_sharp[at] != is_sharp[group[0]]:
                    yield group
                    group = []
            if not group:
                batch, shard = max(sizes[at], default=1), jobs[at].shard.x
                step = self._replica.layout.size + batch * self._row_values
                fed = shard.size + 8 * batch * len(sizes[at])
                room = min(_STEP_VALUES[kind] // step, _FED_VALUES[kind] // fed)
            group.append(at)
        yield group

    def _stacked(self, flat: Sequence[Array] | Array, like: list[Tensor]) -> list[Tensor]:
        """Cut flat models, [jobs, parameters], into tensors [jobs, ...] of their own."""
        whole = torch.from_numpy(np.array(flat, np.float32)).to(self._replica.device)
        pieces = whole.split([tensor.numel() for tensor in like], dim=1)
        return [
            piece.reshape(len(whole), *tensor.shape).to(tensor.dtype).contiguous()
            for piece, tensor in zip(pieces, like, strict=True)
        ]

    def _per_job(self, values: Sequence[float] | Array, dimensions: int) -> Tensor:
        column = torch.tensor(values, dtype=torch.float32, device=self._replica.device)
        return column.reshape(-1, *[1] * (dimensions - 1))

    def _updates(self, jobs: list[Job], tensors: list[Tensor], scale: Array) -> list[_Update]:
        """Return how each trained tensor moves, where every term is multiplied by `scale`."""
        trained, training = self._replica.trained, self._training
        proximal = np.array([job.proximal for job in jobs])
        constants: Sequence[Tensor | None] = [None] * len(trained)
        if proximal.any() or any(job.gradient_offset is not None for job in jobs):
            pulls = [-job.proximal * job.model[self._replica.layout.trained] for job in jobs]
            terms = [
                factor * (pull if job.gradient_offset is None else pull + job.gradient_offset)
                for job, pull, factor in zip(jobs, pulls, scale, strict=True)
            ]
            constants = self._stacked(terms, trained)
        minus_lr, updates = [-job.lr for job in jobs], []
        for value, constant in zip(tensors, constants, strict=False):
            penalty = training.weight_decay if value.ndim > 2 else 0.0
            decay = proximal + penalty * (training.optimizer != "adamw")
            update = _Update(
                value=value,
                velocity=torch.zeros_like(value) if self._has_velocity else None,
                minus_lr=self._per_job(minus_lr, value.ndim),
                decay=self._per_job(scale * decay, value.ndim) if decay.any() else None,
                constant=constant,
            )
            if training.optimizer != "sgd":
                shrinkage = 1 + penalty * update.minus_lr if training.optimizer == "adamw" else None
                update = _AdamUpdate(*vars(update).values(), torch.zeros_like(value), shrinkage)  # type: ignore[call-arg]
            updates.append(update)
        return updates

    def _train(self, jobs: list[Job]) -> list[Tensor]:
        momentum = self._training.momentum
        scale = np.array([1.0 if self._has_velocity else -job.lr for job in jobs])
        radius = np.array([job.sharpness for job in jobs])
        is_sharp = radius.any()
        all_tensors = tensors = self._stacked([job.model for job in jobs], self._replica.tensors)
        updates = self._updates(jobs, tensors, scale)
        rows = StackedRows(jobs, self._replica, self._training, self._dropouts)
        for number, step in enumerate(rows.steps(scale), 1):
            if (busy := len(step.x)) < len(tensors[0]):  # the last jobs have taken all their steps
                tensors, updates = [t[:busy] for t in tensors], [u.first(busy) for u in updates]
            at = (
                self._climbed(tensors, step, radius[:busy] * np.sign(scale[:busy]))
                if is_sharp
                else tensors
            )
            gradient = self._network.gradient(at, step.x, step.masks, partial(_slope, step))
            for update, term in zip(updates, gradient, strict=True):
                update.apply(term, momentum, number)
        return all_tensors

    def _climbed(self, tensors: list[Tensor], step: Step, radius: Array) -> list[Tensor]:
        """Return copies of the tensors, moved by each job's `radius` along the step's gradient."""
        terms = self._network.gradient(tensors, step.x, step.masks, partial(_slope, step))
        squares = torch.stack([_squared_length(term) for term in terms]).sum(0)
        factor = torch.where(squares > 0, self._per_job(radius, 1) * squares.rsqrt(), 0.0)
        moved = [
            torch.baddbmm(tensor, term[0] * factor[:, None, None], term[1])
            if isinstance(term, tuple)
            else torch.addcmul(tensor, term, factor.reshape(-1, *[1] * (term.ndim - 1)))
            for tensor, term in zip(tensors, terms, strict=False)
        ]
        return moved + [tensor.clone() for tensor in tensors[len(moved) :]]

    @torch.no_grad()
    def predict(self, models: Array, x: Array) -> Array:
        """Return [models, rows, outputs] for stored rows."""
        replica = self._replica
        rows = max(256, _STEP_VALUES[replica.device.type] // self._row_values)
        batches = [replica.inputs(batch).contiguous() for batch in replica.upload(x).split(rows)]
        width, outputs = max(1, rows // len(x)), []
        for first in range(0, len(models), width):
            tensors = self._stacked(models[first : first + width], replica.tensors)
            for_each = [batch.expand(len(tensors[0]), *batch.shape) for batch in batches]
            outputs.append(torch.cat([self._network.outputs(tensors, b) for b in for_each], dim=1))
        return np.asarray(torch.cat(outputs).cpu().numpy(), np.float64)


def _squared_length(term: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Return each job's sum of squares of a gradient, [jobs]."""
    if isinstance(term, tuple):
        left, right = term
        outputs, rows, inputs = *left.shape[1:], right.shape[2]
        if rows * (outputs + inputs) < outputs * inputs:  # |AB|² = <AᵀA, BBᵀ> is then cheaper
            return (torch.bmm(left.mT, left) * torch.bmm(right, right.mT)).sum((1, 2))
        term = torch.bmm(left, right)
    return term.square().reshape(len(term), -1).sum(1)


def _slope(step: Step, outputs: Tensor) -> Tensor:
    """Differentiate the cross-entropy, or half the squared error, with a weight for each row."""
    if step.y.is_floating_point():
        return (outputs - step.y) * step.weights
    return outputs.softmax(2).mul_(step.weights).scatter_add_(2, step.y, -step.weights)
