"""Any module for many jobs at once, through `torch.func.vmap`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from clients.learners.neural.replica import Replica
from clients.learners.neural.stacked import Gradient, Slope
from clients.learners.neural.tracing import draws_mask


class _GivenMasks(TorchFunctionMode):
    """Lets each dropout multiply by the next of these masks, since `vmap` would draw others."""

    def __init__(self, masks: list[Tensor]) -> None:
        self._masks = iter(masks)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if draws_mask(function, options):
            return arguments[0] * next(self._masks)
        return function(*arguments, **(options or {}))


class MappedNetwork:
    """See `StackedNetwork`. The replica lends its code, and its own tensors are not used."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def _one_job(self, tensors: list[Tensor], x: Tensor, masks: list[Tensor]) -> Tensor:
        with _GivenMasks(masks) if masks else nullcontext():
            return self._replica.forward_with(tensors, x)

    def outputs(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        self._replica.module.eval()
        return vmap(self._replica.forward_with)(tensors, x)

    @torch.enable_grad()
    def gradient(
        self, tensors: list[Tensor], x: Tensor, masks: list[Tensor], slope_at: Slope
    ) -> Gradient:
        count = len(self._replica.trained)
        trained = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        self._replica.set_training(x.shape[1])
        outputs = vmap(self._one_job)(trained + tensors[count:], x, masks)
        return list(torch.autograd.grad(outputs, trained, slope_at(outputs.detach())))
