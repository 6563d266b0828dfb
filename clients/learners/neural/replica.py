"""One copy of a network, which loads a flat model, takes steps, and gives a flat model back."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.learners.neural import frozen
from clients.learners.neural.frozen import freeze_statistics, frozen_tensors
from clients.learners.neural.inputs import Inputs
from clients.learners.neural.local import LocalRule, local_rule
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Layout, Task, TensorInfo, Training
from clients.protocol.plugins import overrides


class Replica:
    """A network on a device. Flat, it is its trained tensors, other floats, then integers.

    The tensors that are named in `omitted` keep the values that the module came with.
    """

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        training: Training,
        device: torch.device,
        omitted: Collection[str] = (),
    ) -> None:
        self.module, self.device, self._training = module.to(device), device, training
        self.inputs = Inputs(task, device)
        # Some modules take a `view` of their activations, which channels-last would break.
        self._channels_last = len(task.shape) == 3 and _accepts_channels_last(module, task, device)
        freeze_statistics(module)
        frozen = [t for name, t in frozen_tensors(module).items() if name not in omitted]
        self.trained: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        named = module.state_dict(keep_vars=True)
        known = {id(tensor) for tensor in (*self.trained, *map(named.get, omitted))}
        state = {id(tensor): tensor for tensor in named.values() if isinstance(tensor, Tensor)}
        others = [tensor for key, tensor in state.items() if key not in known]
        buffers = [tensor for tensor in others if tensor.is_floating_point()]
        counters = [tensor for tensor in others if not tensor.is_floating_point()]
        self.tensors = self.trained + buffers + counters
        self.infos = tuple(_info(module, named, tensor) for tensor in self.tensors)
        weights, floats, integers, still = (
            sum(t.numel() for t in part) for part in (self.trained, buffers, counters, frozen)
        )
        self.layout = Layout(weights, 0, floats, integers, still, tensors=self.infos)
        self._start = [torch.empty_like(tensor) for tensor in self.trained]
        self._offset: list[Tensor] = []
        self._rule = local_rule(training)
        self._proximal, self._sharpness, self._has_offset = 0.0, 0.0, False
        self._norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]
        self._norms_rest = False
        self._rule_repeats = overrides(self._rule, LocalRule, "step")
        self.optimizer = self._new_optimizer(training.lr)

    def _new_optimizer(self, lr: float) -> torch.optim.Optimizer:
        """Biases and normalisation's scales and shifts have one dimension, and do not decay."""
        groups: list[dict[str, Any]] = [
            {
                "params": [p for p in self.trained if p.ndim > 1],
                "weight_decay": self._training.weight_decay,
            },
            {"params": [p for p in self.trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        used = [group for group in groups if group["params"]]
        return self._rule.optimizer(used, replace(self._training, lr=lr))

    @torch.no_grad()
    def load(self, model: Array) -> None:
        """Take on a flat model."""
        _unflatten(model, self.tensors)

    @torch.no_grad()
    def begin(self, job: Job) -> None:
        """Start a job, with no memory of the last.

        Our own optimizer is kept and its momentum zeroed, which saves time, and lets a captured
        step go on knowing its tensors by address.
        """
        self.load(job.model)
        self.module.train()
        self._proximal, self._sharpness = job.proximal, job.sharpness
        self._has_offset = job.gradient_offset is not None
        if job.proximal or self._training.local:
            torch._foreach_copy_(self._start, self.trained)
        if job.gradient_offset is not None:
            self._offset = self._offset or [torch.empty_like(tensor) for tensor in self.trained]
            _unflatten(job.gradient_offset, self._offset)
        if self._training.local:
            self.optimizer = self._new_optimizer(job.lr)
        else:
            for group in self.optimizer.param_groups:
                group["lr"] = job.lr
        for tensor in self._optimizer_state():
            tensor.zero_()
        self._rule.begin(self.module, job)

    def state(self) -> list[Tensor]:
        """Return every tensor that a step may change, the trained ones first."""
        return [*self.tensors, *self._optimizer_state()]

    def _optimizer_state(self) -> Iterator[Tensor]:
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return (value for value in values if isinstance(value, Tensor))

    @torch.no_grad()
    def dump(self) -> Array:
        """Return the flat model."""
        flat = torch.cat([tensor.reshape(-1).float() for tensor in self.tensors])
        return np.asarray(flat.cpu().numpy())

    def upload(self, array: Array) -> Tensor:
        """Return a copy of an array on the network's device."""
        return torch.tensor(array, device=self.device)

    def scaled(self, x: Tensor, moves: Tensor | None = None) -> Tensor:
        """Return stored rows as the module takes them."""
        inputs = self.inputs(x, moves)
        return inputs if self._channels_last else inputs.contiguous()

    def forward(self, x: Tensor, moves: Tensor | None = None) -> Tensor:
        """Return the network's outputs for stored rows, [rows, outputs]."""
        outputs: Tensor = self.module(self.scaled(x, moves))
        return outputs if outputs.ndim == 2 else outputs.reshape(len(x), -1)

    def set_training(self, rows: int) -> None:
        """Ready the module for a batch. One row has no variance to be normalised by."""
        if self._norms_rest or not self.module.training:
            self.module.train()
        self._norms_rest = rows == 1 and bool(self._norms)
        if self._norms_rest:
            for norm in self._norms:
                norm.eval()

    def step(
        self, x: Tensor, y: Tensor, moves: Tensor | None, precision: torch.dtype | None = None
    ) -> None:
        """Take one step; with `precision`, computing the outputs in that type."""
        self.set_training(y.shape[0])
        repeats = self._sharpness or self._rule_repeats
        draws = generator_of(self.device).get_state() if repeats else None
        calls = 0

        def gradients() -> Tensor:
            nonlocal calls
            calls += 1
            if calls == 1 or draws is None:
                return self._backward(x, y, moves, precision)
            generator_of(self.device).set_state(draws)
            with _restored(list(self.module.buffers())):
                return self._backward(x, y, moves, precision)

        def closure() -> Tensor:
            with torch.enable_grad():
                loss = gradients()
                if self._sharpness:
                    with _restored(self.trained):
                        self._climb()
                        gradients()
                if self._proximal or self._has_offset:
                    loss = loss + self._add_pull_and_offset()
            return loss

        self._rule.step(self.optimizer, closure)

    def _backward(
        self, x: Tensor, y: Tensor, moves: Tensor | None, precision: torch.dtype | None
    ) -> Tensor:
        for tensor in self.trained:
            tensor.grad = None
        # A capture cannot use autocast's cache of converted weights.
        lower = precision and torch.autocast(self.device.type, precision, cache_enabled=False)
        with lower or nullcontext():
            loss = self._rule.objective(self.module, self.scaled(x, moves), y)
        if self._training.local:
            loss = loss + self._rule.penalty(self.trained, self._start)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _climb(self) -> None:
        """Move by the sharpness radius along the gradient."""
        moved = [(tensor, tensor.grad) for tensor in self.trained if tensor.grad is not None]
        length = torch.stack([gradient.norm() for _, gradient in moved]).norm().clamp(min=1e-30)
        for tensor, gradient in moved:
            tensor.add_(gradient / length, alpha=self._sharpness)

    def _add_pull_and_offset(self) -> Tensor:
        """Add the gradients of the job's two extra terms, and return their value."""
        terms = []
        if self._proximal:
            pairs = zip(self.trained, self._start, strict=True)
            terms += [self._proximal / 2 * (now - then).square().sum() for now, then in pairs]
        if self._has_offset:
            pairs = zip(self.trained, self._offset, strict=True)
            terms += [(now * offset).sum() for now, offset in pairs]
        total = torch.stack(terms).sum()
        total.backward()
        return total.detach()


def _info(module: nn.Module, named: dict[str, Any], tensor: Tensor) -> TensorInfo:
    info = TensorInfo(tuple(name for name in named if named[name] is tensor), tuple(tensor.shape))
    layer = dict(module.named_modules()).get(info.layer) if info.names else None
    return replace(info, kind=type(layer).__name__)


def generator_of(device: torch.device) -> torch.Generator:
    """Return the generator that dropout draws from."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def _unflatten(flat: Array, tensors: list[Tensor]) -> None:
    whole = torch.tensor(flat, dtype=torch.float32, device=tensors[0].device)
    for tensor, piece in zip(tensors, whole.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(piece.view(tensor.shape))


@contextmanager
def _restored(tensors: list[Tensor]) -> Iterator[None]:
    """Put these tensors' values back afterwards."""
    before = [tensor.detach().clone() for tensor in tensors]
    yield
    for tensor, value in zip(tensors, before, strict=True):
        tensor.detach().copy_(value)


@torch.no_grad()
def _accepts_channels_last(module: nn.Module, task: Task, device: torch.device) -> bool:
    """Convert the module to channels-last, unless it then fails on a blank batch."""
    blank = torch.zeros((2, *task.shape), device=device).permute(0, 3, 1, 2)
    try:
        module.to(memory_format=torch.channels_last).eval()(blank)
    except RuntimeError:
        module.to(memory_format=torch.contiguous_format)
        return False
    return True


class Replicas:
    """Makes a new replica at each call. It holds no learner, so a trainer can hold it.

    Attributes:
        digest: Of the frozen tensors that are in no flat model.
        omits_trained_values: Whether some of those are more than a constant.
    """

    def __init__(
        self, build: Callable[[], nn.Module], task: Task, training: Training, device: torch.device
    ) -> None:
        self._build, self._task, self._training, self._device = build, task, training, device
        omitted = {}
        if training.omits_frozen_layers and frozen.frozen_tensors(first := self._module(0)):
            omitted = frozen.made_alike(first, self._module(1))
        self._omitted, self.digest = frozenset(omitted), frozen.digest(omitted)
        self.omits_trained_values = any(t.min() < t.max() for t in omitted.values() if t.numel())

    def __call__(self, seed: int = 0, device: torch.device | None = None) -> Replica:
        place = device or self._device
        return Replica(self._module(seed), self._task, self._training, place, self._omitted)

    def _module(self, seed: int) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        module = self._build()
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            # Lazy layers take their sizes from the first rows that they see.
            kind = torch.long if self._task.integers else None
            blank = torch.zeros((2, *self._task.shape), dtype=kind)
            with torch.no_grad():
                module.eval()(blank.permute(0, 3, 1, 2).contiguous() if blank.ndim == 4 else blank)
        return module
