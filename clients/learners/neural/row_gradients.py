"""Each row's own gradient of a module, which private training clips."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from clients.learners.neural.dense import DenseNetwork
from clients.learners.neural.inputs import draw_moves
from clients.learners.neural.local import LocalRule
from clients.learners.neural.replica import Replica, generator_of
from clients.learners.neural.tracing import trace
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.model import RowGradients, Training

_MOST_VALUES = 1 << 23


class GradientsByRow:
    """A plain stack of linear layers gives them as factors. Any other module sees one row a time.

    Attributes:
        rows: How many to give it at once.
    """

    def __init__(self, replica: Replica, training: Training, blank: Tensor) -> None:
        self._replica, self._training = replica, training
        in_training, in_scoring = (trace(replica, blank, training=mode) for mode in (True, False))
        norms = (m for m in replica.module.train().modules() if hasattr(m, "running_mean"))
        if any(m.training and _uses_statistics(m) for m in norms):
            raise InputError(
                f"epsilon does not go with model={training.model!r}, whose normalisation takes "
                "statistics of the rows without noise. Choose mlp or cnn, or a module with "
                "GroupNorm or LayerNorm."
            )
        self._dropouts = [call for call in in_training.calls if call.drops]
        self._dense = DenseNetwork.of(in_training, in_scoring, replica.tensors)
        values = in_training.values_per_row + (0 if self._dense else replica.layout.weights)
        self.rows = max(1, _MOST_VALUES // values)

    @torch.no_grad()
    def __call__(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        replica, moves = self._replica, None
        replica.load(model)
        generator_of(replica.device).manual_seed(seed)
        if self._training.augment:
            moves = replica.upload(draw_moves(np.random.default_rng(seed), len(y)))
        inputs = replica.inputs(replica.upload(x), moves).contiguous()
        labels = replica.upload(y.astype(np.float32 if y.dtype.kind == "f" else np.int64))
        ones = torch.ones((len(y), 1))
        if self._dense is None:
            pairs = [(ones, one.reshape(len(y), -1)) for one in self._mapped(inputs, labels)]
        else:
            masks = [call.mask(len(y))[None] for call in self._dropouts]
            found: dict[int | None, tuple[Tensor, Tensor]] = {}
            tensors, slope_at = [t[None] for t in replica.tensors], partial(_slopes, labels)
            for layer, slope, own in self._dense.backward(tensors, inputs[None], masks, slope_at):
                found |= {layer.weight: (slope[0], own[0]), layer.bias: (slope[0], ones)}
            pairs = [found[at] for at in range(len(tensors))]
        return [(left.cpu().numpy(), right.cpu().numpy()) for left, right in pairs]

    def _mapped(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        module, infos = self._replica.module.train(), self._replica.infos

        def loss(trained: list[Tensor], row: Tensor, label: Tensor) -> Tensor:
            pairs = zip(infos, trained, strict=False)
            named = {name: tensor for info, tensor in pairs for name in info.names}
            outputs = functional_call(module, named, (row[None],), tie_weights=False)
            return LocalRule().loss(outputs.reshape(1, -1), label[None])

        trained = [tensor.detach() for tensor in self._replica.trained]
        try:
            return vmap(grad(loss), (None, 0, 0), randomness="different")(trained, inputs, labels)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"epsilon needs each row's gradient, and model={self._training.model!r} fails "
                f"under torch.func.vmap ({str(error).partition(chr(10))[0]}). Change that "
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
