"""A plain stack of linear layers and activations, differentiated by hand for many jobs at once.

A weight's gradient is handed on as the two factors of a product. The step then multiplies them
straight into the weights, and the gradient is never written to memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clients.learners.neural.replica import Replica
from clients.learners.neural.stacked import Gradient, Slope
from clients.learners.neural.tracing import DROPOUTS, Call, Trace, trace

_RESHAPES = ("flatten", "view", "reshape")
_aten = torch.ops.aten
_BACKWARD: dict[str, Callable[..., Tensor]] = {
    "relu": lambda d, x, y: _aten.threshold_backward.default(d, y, 0),
    "tanh": lambda d, x, y: _aten.tanh_backward(d, y),
    "sigmoid": lambda d, x, y: _aten.sigmoid_backward(d, y),
    "silu": lambda d, x, y: _aten.silu_backward(d, x),
    "gelu": lambda d, x, y, **options: _aten.gelu_backward(d, x, **options),
    "leaky_relu": lambda d, x, y, negative_slope=0.01: _aten.leaky_relu_backward(
        d, x, negative_slope, False
    ),
    "elu": lambda d, x, y, alpha=1.0: _aten.elu_backward(d, alpha, 1, 1, False, x),
    "log_softmax": lambda d, x, y, dim: d - y.exp() * d.sum(dim, keepdim=True),
}
"""For each activation y = f(x), the slope at x from the slope d at y.

Autograd would add 30 microseconds to a step, which is a quarter of a small network's.
"""


class FactoredWeight:
    """Each job's weight [outputs, inputs], as `first` plus the products of its steps' factors.

    It takes the first jobs if it is given fewer than all, and has room for `rows` rows of each.
    """

    def __init__(self, first: Tensor, jobs: int, rows: int) -> None:
        self._first, self._used = first, 0
        self._slopes, self._inputs = (first.new_zeros(jobs, rows, width) for width in first.shape)

    def outputs(self, x: Tensor) -> Tensor:
        """Return each job's x Wᵀ."""
        return self._with_steps(x @ self._first.T, x, self._inputs, self._slopes)

    def back(self, slope: Tensor) -> Tensor:
        """Return each job's slope W."""
        return self._with_steps(slope @ self._first, slope, self._slopes, self._inputs)

    def _with_steps(self, product: Tensor, x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if not self._used:
            return product
        so_far = np.s_[: len(x), : self._used]
        return product.baddbmm_(x.bmm(left[so_far].mT), right[so_far])

    def add(self, slope: Tensor, inputs: Tensor) -> None:
        """Add slopeᵀ inputs to each job's weight."""
        jobs, rows, _ = slope.shape
        place = np.s_[:jobs, self._used : self._used + rows]
        self._slopes[place], self._inputs[place] = slope, inputs
        self._used += rows

    def average(self, shares: Tensor) -> None:
        """Make `first` the mean of the jobs' weights, in place. `shares` [jobs] add up to 1."""
        slopes = self._slopes * shares[:, None, None]
        self._first.addmm_(slopes.flatten(0, 1).T, self._inputs.flatten(0, 1))


class _Linear(NamedTuple):
    """Where a layer's weight [outputs, inputs] and bias lie among the network's tensors."""

    weight: int
    bias: int | None = None


class _Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


_Layer: TypeAlias = _Linear | _Activation | Call
"""A `Call` is a dropout, which multiplies by the next of a step's masks."""


class DenseNetwork:
    """See `StackedNetwork`."""

    def __init__(self, layers: list[_Layer]) -> None:
        self._layers = layers
        self._first_linear = [type(layer) for layer in layers].index(_Linear)

    def _forward(self, tensors: list[Any], x: Tensor, masks: list[Tensor]) -> list[Tensor]:
        """Return each layer's input, and then the last one's output."""
        values, masks = [x.flatten(2)], masks[::-1]
        for layer in self._layers:
            x = values[-1]
            if isinstance(layer, _Activation):
                x = layer.forward(x)
            elif isinstance(layer, Call):
                x = x * masks.pop().flatten(2) if masks else x
            elif isinstance(weight := tensors[layer.weight], FactoredWeight):
                x = weight.outputs(x)
                x = x if layer.bias is None else x.add_(tensors[layer.bias].unsqueeze(1))
            elif layer.bias is None:
                x = torch.bmm(x, weight.mT)
            else:
                x = torch.baddbmm(tensors[layer.bias].unsqueeze(1), x, weight.mT)
            values.append(x)
        return values

    def outputs(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        return self._forward(tensors, x, [])[-1]

    def gradient(
        self, tensors: list[Tensor], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> Gradient:
        factors = self.factors(tensors, x, masks, slope_at)
        return [slope.sum(1) if inputs is None else (slope.mT, inputs) for slope, inputs in factors]

    def factors(
        self, tensors: list[Any], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Return for each tensor the slope at its layer's output, and for a weight the input.

        Both are [jobs, rows, width]. A weight may be a `FactoredWeight`.
        """
        values, masks = self._forward(tensors, x, masks), list(masks)
        slope = slope_at(values[-1])
        found: dict[int | None, tuple[Tensor, Tensor | None]] = {}
        for at in reversed(range(len(self._layers))):
            layer = self._layers[at]
            if isinstance(layer, _Activation):
                slope = layer.backward(slope, values[at], values[at + 1])
            elif isinstance(layer, Call):
                slope = slope * masks.pop().flatten(2)
            else:
                found[layer.weight], found[layer.bias] = (slope, values[at]), (slope, None)
                if at == self._first_linear:  # nothing before it is trained
                    break
                weight = tensors[layer.weight]
                slope = (
                    weight.back(slope) if isinstance(weight, FactoredWeight) else slope.bmm(weight)
                )
        return [found[at] for at in range(len(tensors))]


def dense_network(replica: Replica, x: Tensor) -> DenseNetwork | None:
    """Return the stack that a module is, by its passes over stored rows; or None if it is none."""
    in_training, in_scoring = (trace(replica, x, training=mode) for mode in (True, False))
    if in_scoring.dropouts or _functions(in_training) != _functions(in_scoring):
        return None
    places = {tensor: at for at, tensor in enumerate(replica.trained)}
    layers, used, current = list[_Layer](), [], in_training.inputs
    for call in in_training.calls:
        if not call.arguments or call.arguments[0] is not current:
            return None
        name = call.function.__name__.rstrip("_")
        others = [other for other in call.arguments[1:] if other is not None]
        is_reshape = name in _RESHAPES and len(call.result) == len(current)
        if call.drops:
            layers.append(call)
        elif current.ndim == 2 and call.function is functional.linear and not call.options:
            own = [places.get(tensor, -1) for tensor in others]
            layers.append(_Linear(*own))
            used += own
        elif current.ndim == 2 and name in _BACKWARD and not others:
            layers.append(_activation(name, call))
        elif not (is_reshape or call.function in DROPOUTS):
            return None
        current = call.result
    uses_each_tensor_once = sorted(used) == list(range(len(replica.tensors)))
    is_whole = uses_each_tensor_once and current is in_training.outputs
    return DenseNetwork(layers) if is_whole else None


def _functions(one_pass: Trace) -> list[object]:
    return [call.function for call in one_pass.calls if call.function not in DROPOUTS]


def _activation(name: str, call: Call) -> _Activation:
    """Return an activation that takes [jobs, rows, width], and leaves its input as it is."""
    options = {key: value for key, value in call.options.items() if key != "inplace"}
    if name == "log_softmax":
        options = {"dim": 2}
    forward = partial(getattr(functional, name), **options)
    return _Activation(forward, partial(_BACKWARD[name], **options))
