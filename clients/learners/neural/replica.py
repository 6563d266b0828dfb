"""One copy of a network, which loads a flat model, takes steps, and gives a flat model back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.learners.neural.inputs import Inputs
from clients.learners.neural.local import local_rules
from clients.protocol.messages import TensorInfo
from clients.protocol.terms import Array, Layout, Task, Training


class Replica:
    """A network on a device. Flat, it is its trained tensors, other floats, then integers."""

    def __init__(
        self, module: nn.Module, task: Task, training: Training, device: torch.device
    ) -> None:
        self.module, self.device, self._training = module.to(device), device, training
        self.inputs = Inputs(task, device)
        if len(task.shape) == 3:
            # Some modules take a `view` of their activations, which channels-last would break.
            self._channels_last = _accepts_channels_last(module, task, device)
        else:
            self._channels_last = False
        self._trained: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        known = {id(tensor) for tensor in self._trained}
        named = module.state_dict(keep_vars=True)
        state = {id(tensor): tensor for tensor in named.values() if isinstance(tensor, Tensor)}
        others = [tensor for key, tensor in state.items() if key not in known]
        buffers = [tensor for tensor in others if tensor.is_floating_point()]
        counters = [tensor for tensor in others if not tensor.is_floating_point()]
        self._tensors = self._trained + buffers + counters
        self.tensors = tuple(
            TensorInfo(tuple(name for name in named if named[name] is t), tuple(t.shape))
            for t in self._tensors
        )
        frozen = [p for p in module.parameters() if not p.requires_grad]
        weights, *rest = (
            sum(t.numel() for t in part) for part in (self._trained, buffers, counters, frozen)
        )
        self.layout = Layout(weights, 0, *rest)
        self._start = [torch.empty_like(tensor) for tensor in self._trained]
        self._rules = local_rules(training)
        self._penalised = training.proximal or training.local
        self.optimizer = self._new_optimizer()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        """Biases and normalisation's scales and shifts have one dimension, and do not decay."""
        groups: list[dict[str, Any]] = [
            {
                "params": [p for p in self._trained if p.ndim > 1],
                "weight_decay": self._training.weight_decay,
            },
            {"params": [p for p in self._trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return self._rules[0].optimizer(
            [group for group in groups if group["params"]], self._training
        )

    @torch.no_grad()
    def load(self, model: Array) -> None:
        """Take on a flat model."""
        flat = torch.tensor(model, dtype=torch.float32, device=self.device)
        pieces = flat.split([tensor.numel() for tensor in self._tensors])
        for tensor, piece in zip(self._tensors, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))

    @torch.no_grad()
    def begin(self, model: Array, *, in_place: bool = False) -> None:
        """Start a round from a flat model, with no memory of the last.

        A captured step knows its tensors by address, so `in_place` zeroes the optimizer's state
        and does not replace it. For SGD's momentum the two come to the same.
        """
        self.load(model)
        self.module.train()
        for start, tensor in (
            zip(self._start, self._trained, strict=True) if self._penalised else ()
        ):
            start.copy_(tensor)
        if not in_place:
            self.optimizer = self._new_optimizer()
        for tensor in self._optimizer_state():
            tensor.zero_()

    def _optimizer_state(self) -> Iterator[Tensor]:
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return (value for value in values if isinstance(value, Tensor))

    @torch.no_grad()
    def dump(self) -> Array:
        """Return the flat model."""
        flat = torch.cat([tensor.reshape(-1).float() for tensor in self._tensors])
        return np.asarray(flat.cpu().numpy())

    def forward(self, x: Tensor, moves: Tensor | None = None) -> Tensor:
        """Return the network's outputs for stored rows, [rows, outputs]."""
        inputs = self.inputs(x, moves)
        outputs: Tensor = self.module(inputs if self._channels_last else inputs.contiguous())
        return outputs.reshape(len(x), -1)

    def step(
        self, x: Tensor, y: Tensor, moves: Tensor | None, precision: torch.dtype | None = None
    ) -> None:
        """Take one step; with `precision`, computing the outputs in that type."""
        self.optimizer.zero_grad()
        # A capture cannot use autocast's cache of converted weights.
        with torch.autocast(
            self.device.type, precision, enabled=precision is not None, cache_enabled=False
        ):
            outputs = self.forward(x, moves)
        loss = self._rules[0].loss(outputs.float(), y)
        for rule in self._rules if self._penalised else ():
            loss = loss + rule.penalty(self._trained, self._start)
        loss.backward()
        self.optimizer.step()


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
