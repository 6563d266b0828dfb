"""A plain stack of linear layers and activations, differentiated by hand for many jobs at once.

A weight's gradient is handed on as the two factors of a product. The step then multiplies them
straight into the weights, and the gradient is never written to memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from clients.learners.neural.stacked import Gradient, Slope
from clients.learners.neural.tracing import DROPOUTS, Call, Trace

_aten = torch.ops.aten
_RESHAPES = ("flatten", "view", "reshape")


@dataclass(frozen=True)
class _Linear:
    """Where a layer's weight [outputs, inputs] and bias lie among the network's tensors."""

    weight: int
    bias: int | None


@dataclass(frozen=True)
class _Activation:
    """`backward` takes the slope at the output, then the input and the output."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


class _Dropout:
    """Multiplies by the next of a step's masks."""


_Layer = _Linear | _Activation | _Dropout


def _activation(name: str, options: dict[str, Any]) -> _Activation | None:
    slope, alpha = options.get("negative_slope", 0.01), options.get("alpha", 1.0)
    approximate = options.get("approximate", "none")
    known = {
        "relu": _Activation(torch.relu, lambda d, _, y: _aten.threshold_backward(d, y, 0)),
        "tanh": _Activation(torch.tanh, lambda d, _, y: _aten.tanh_backward(d, y)),
        "sigmoid": _Activation(torch.sigmoid, lambda d, _, y: _aten.sigmoid_backward(d, y)),
        "silu": _Activation(functional.silu, lambda d, x, _: _aten.silu_backward(d, x)),
        "gelu": _Activation(
            partial(functional.gelu, approximate=approximate),
            lambda d, x, _: _aten.gelu_backward(d, x, approximate=approximate),
        ),
        "leaky_relu": _Activation(
            partial(functional.leaky_relu, negative_slope=slope),
            lambda d, x, _: _aten.leaky_relu_backward(d, x, slope, False),
        ),
        "elu": _Activation(
            partial(functional.elu, alpha=alpha),
            lambda d, x, _: _aten.elu_backward(d, alpha, 1, 1, False, x),
        ),
        "log_softmax": _Activation(
            partial(torch.log_softmax, dim=2), lambda d, _, y: d - y.exp() * d.sum(2, keepdim=True)
        ),
    }
    return known.get(name)


class DenseNetwork:
    """See `StackedNetwork`."""

    def __init__(self, layers: Sequence[_Layer]) -> None:
        self._layers = layers
        self._first_linear = [isinstance(layer, _Linear) for layer in layers].index(True)

    @classmethod
    def of(cls, training: Trace, scoring: Trace, tensors: list[Tensor]) -> "DenseNetwork | None":
        """Return the network that both traces show, or None if it is no plain stack."""
        places = {id(tensor): at for at, tensor in enumerate(tensors) if tensor.requires_grad}
        layers = _layers(training, places)
        steps = [
            [call.function for call in one.calls if call.function not in DROPOUTS]
            for one in (training, scoring)
        ]
        if layers is None or steps[0] != steps[1] or any(call.drops for call in scoring.calls):
            return None
        linear = [layer for layer in layers if isinstance(layer, _Linear)]
        used = [at for layer in linear for at in (layer.weight, layer.bias) if at is not None]
        is_whole = sorted(used) == list(range(len(tensors)))
        return cls(layers) if is_whole else None

    def _forward(self, tensors: list[Tensor], x: Tensor, masks: list[Tensor]) -> list[Tensor]:
        """Return each layer's input, and then the last one's output."""
        values, masks = [x.flatten(2)], masks[::-1]
        for layer in self._layers:
            x = values[-1]
            if isinstance(layer, _Activation):
                x = layer.forward(x)
            elif isinstance(layer, _Dropout):
                x = x * masks.pop().flatten(2) if masks else x
            elif layer.bias is None:
                x = torch.bmm(x, tensors[layer.weight].mT)
            else:
                x = torch.baddbmm(tensors[layer.bias].unsqueeze(1), x, tensors[layer.weight].mT)
            values.append(x)
        return values

    def outputs(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        return self._forward(tensors, x, [])[-1]

    def gradient(
        self, tensors: list[Tensor], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> Gradient:
        terms = dict[int, Tensor | tuple[Tensor, Tensor]]()
        for layer, slope, inputs in self.backward(tensors, x, masks, slope_at):
            terms[layer.weight] = slope.mT, inputs
            if layer.bias is not None:
                terms[layer.bias] = slope.sum(1)
        return [terms[at] for at in range(len(tensors))]

    def backward(
        self, tensors: list[Tensor], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> Iterator[tuple[_Linear, Tensor, Tensor]]:
        """Yield each linear layer from the last, with the slope at its output, and its input."""
        values, masks = self._forward(tensors, x, masks), list(masks)
        slope = slope_at(values[-1])
        for at in reversed(range(len(self._layers))):
            layer = self._layers[at]
            if isinstance(layer, _Activation):
                slope = layer.backward(slope, values[at], values[at + 1])
            elif isinstance(layer, _Dropout):
                slope = slope * masks.pop().flatten(2)
            else:
                yield layer, slope, values[at]
                if at == self._first_linear:  # nothing before it is trained
                    return
                slope = torch.bmm(slope, tensors[layer.weight])


def _layers(trace: Trace, places: dict[int, int]) -> list[_Layer] | None:
    """Follow the calls, each of which must take the result of the one before."""
    layers: list[_Layer] = []
    current = trace.inputs
    for call in trace.calls:
        if not call.arguments or call.arguments[0] is not current:
            return None
        only_reshapes = call.function.__name__ in _RESHAPES and len(call.result) == len(current)
        is_idle_dropout = call.function in DROPOUTS and not call.drops
        if not (only_reshapes or is_idle_dropout):
            if (layer := _layer(call, places)) is None:
                return None
            layers.append(layer)
        current = call.result
    return layers if current is trace.outputs else None


def _layer(call: Call, places: dict[int, int]) -> _Layer | None:
    x, *others = call.arguments
    if call.drops:
        return _Dropout()
    if x.ndim != 2:
        return None
    if call.function is not functional.linear:
        return None if others else _activation(call.function.__name__.rstrip("_"), call.options)
    found = [places.get(id(tensor), -1) for tensor in others if tensor is not None]
    if -1 in found or call.options:
        return None
    return _Linear(found[0], found[1] if len(found) > 1 else None)
