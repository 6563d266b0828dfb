"""The families of the networks in `networks.py`. A server reads them without PyTorch."""

import math

from clients.learners.family import DataFacts, Family, Keys, PrivateSteps

_MANY_INPUTS = 1000
_RESNET = Family(defaults={"batch-size": 128, "lr": 0.1, "weight-decay": 5e-4}, needs_torch=True)


def _private_mlp(keys: Keys, data: DataFacts) -> PrivateSteps:
    if data.squared_length:  # a table's gradients agree more, so such steps would overshoot
        return PrivateSteps()
    return PrivateSteps(noise=0.075, most_lr=4, anneal=0.3, most_batches=8)


FAMILIES = {
    "mlp": Family(
        "a multilayer perceptron",
        defaults={"epochs": 20, "batch-size": 10, "lr": 0.1},
        defaults_for=lambda _, data: {"lr": 0.01} if math.prod(data.shape) > _MANY_INPUTS else {},
        needs_torch=True,
        gets_baselines=True,
        private_steps=_private_mlp,
        scales_label=True,
        input_keys=("hidden",),
    ),
    "cnn": Family(needs_torch=True),
    "resnet8": _RESNET,
    "resnet20": _RESNET,
    "resnet56": _RESNET,
}
