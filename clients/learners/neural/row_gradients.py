"""Each row's own gradient of a module, which private training clips."""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from clients.learners.neural.dense import dense_network
from clients.learners.neural.inputs import draw_moves
from clients.learners.neural.local import LocalRule
from clients.learners.neural.replica import Replica, generator_of
from clients.learners.neural.tracing import trace
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.model import RowGradients

_MOST_VALUES = {"cpu": 1 << 23, "cuda": 1 << 27}
"""How many activations and gradients one call may hold."""


class GradientsByRow:
    """A plain stack of linear layers gives them as factors. Any other module sees one row a time.

    Attributes:
        rows: How many to give it at once.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        in_training = trace(replica, replica.inputs.blank, training=True)
        norms = (layer for layer in replica.module.modules() if hasattr(layer, "running_mean"))
        if any(norm.training and _uses_statistics(norm) for norm in norms):
            raise InputError(
                f"epsilon does not go with model={replica.training.model!r}, whose normalisation "
                "takes statistics of the rows without noise. Choose mlp or cnn, or a module with "
                "GroupNorm or LayerNorm."
            )
        self._dropouts = in_training.dropouts
        self._dense = dense_network(replica, replica.inputs.blank)
        values = in_training.values_per_row + (0 if self._dense else replica.layout.weights)
        self.rows = max(1, _MOST_VALUES[replica.device.type] // values)

    @torch.no_grad()
    def __call__(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        replica, moves = self._replica, None
        replica.load(model)
        generator_of(replica.device).manual_seed(seed)
        if replica.training.augment:
            moves = replica.upload(draw_moves(np.random.default_rng(seed), len(y)))
        inputs = replica.inputs(replica.upload(x), moves).contiguous()
        labels, ones = replica.upload_labels(y), torch.ones((len(y), 1), device=replica.device)
        tensors = [tensor.detach() for tensor in replica.trained]
        if self._dense:
            masks = [call.mask(len(y))[None] for call in self._dropouts]
            as_one_job = [tensor[None] for tensor in tensors]
            found = self._dense.factors(as_one_job, inputs[None], masks, partial(_slopes, labels))
            pairs = [(slope[0], ones if own is None else own[0]) for slope, own in found]
        else:
            pairs = [
                (ones, one.reshape(len(y), -1)) for one in self._mapped(tensors, inputs, labels)
            ]
        if replica.device.type != "cpu":  # they are clipped there, and only their sum comes back
            return cast("RowGradients", pairs)
        return [(left.numpy(), right.numpy()) for left, right in pairs]

    def _mapped(self, tensors: list[Tensor], inputs: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(tensors: list[Tensor], row: Tensor, label: Tensor) -> Tensor:
            return LocalRule().loss(self._replica.forward_with(tensors, row[None]), label[None])

        self._replica.module.train()
        try:
            return vmap(grad(loss), (None, 0, 0), randomness="different")(tensors, inputs, labels)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"epsilon needs each row's gradient, and model={self._replica.training.model!r} "
                f"fails under torch.func.vmap ({str(error).partition(chr(10))[0]}). Change that "
                "operation."
            ) from None


def _uses_statistics(norm: nn.Module) -> bool:
    return norm.running_mean is not None or isinstance(norm, nn.modules.batchnorm._BatchNorm)


def _slopes(labels: Tensor, outputs: Tensor) -> Tensor:
    """Differentiate each row's cross-entropy, or half its squared error."""
    if labels.is_floating_point():
        return outputs - labels[:, None]
    chances = outputs.softmax(2).clamp_(min=1e-12)  # subnormal numbers are slow
    return chances - nn.functional.one_hot(labels, outputs.shape[2])
