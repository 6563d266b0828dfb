"""Watching one forward pass of a module, to learn what it is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clients.learners.neural.replica import Replica, generator_of

DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


@dataclass(frozen=True)
class Call:
    """One PyTorch function that the module called, and the tensor that came of it."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    options: dict[str, Any]
    result: Tensor

    @property
    def drops(self) -> bool:
        """Whether the call is a dropout that draws a mask."""
        return draws_mask(self.function, self.options)

    def mask(self, rows: int) -> Tensor:
        """Draw what this dropout multiplies by, exactly as it would for a batch of so many rows."""
        result = self.result
        layout = torch.contiguous_format if result.is_contiguous() else torch.channels_last
        ones = torch.empty((rows, *result.shape[1:]), device=result.device, memory_format=layout)
        return self.function(ones.fill_(1), self.options["p"])


@dataclass(frozen=True)
class Trace:
    """The calls that lead from a batch of `inputs` to the module's `outputs`."""

    inputs: Tensor
    calls: list[Call]
    outputs: Tensor

    @cached_property
    def values_per_row(self) -> int:
        """How many numbers the pass computes for each row."""
        values = self.inputs.numel() + sum(call.result.numel() for call in self.calls)
        return values // len(self.inputs)

    @property
    def dropouts(self) -> list[Call]:
        """The calls that draw a mask."""
        return [call for call in self.calls if call.drops]


def draws_mask(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """Whether a call is a dropout that is switched on."""
    return function in DROPOUTS and bool(options["training"] and options["p"])


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        # A call that gives no tensor may still have written to one, or have read its values.
        if not isinstance(result, torch.Size) and function not in (Tensor.size, Tensor.__len__):
            tensor = result if isinstance(result, Tensor) else torch.empty(0)
            self.calls.append(Call(function, arguments, options or {}, tensor))
        return result


@torch.no_grad()
def trace(replica: Replica, x: Tensor, *, training: bool) -> Trace:
    """Record a pass over the stored rows `x`, with dropout masks that are always the same."""
    inputs = replica.scaled(x)
    replica.module.train(training)
    generator_of(replica.device).manual_seed(0)
    with _Recorder() as recorder:
        outputs = replica.module(inputs)
    return Trace(inputs, recorder.calls, outputs)


def mixes_rows(replica: Replica, x: Tensor) -> bool:
    """Whether a row's training depends on the rest of its batch, as under batch normalisation."""
    before, other = replica.dump(), torch.cat([x[:-1], x[:1]])
    first, second = (trace(replica, rows, training=True).outputs[:-1] for rows in (x, other))
    return not torch.equal(first, second) or bool((replica.dump() != before).any())
