"""Arivazhagan et al., "Federated Learning with Personalization Layers" (2019)."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import PositiveInt

from fedgen_flwr import Algorithm, Array, InputError, Layout


@dataclass(frozen=True)
class FedPer(Algorithm):
    """Each client keeps the network's last layers, and the others are averaged."""

    head_layers: PositiveInt = field(
        default=1, metadata={"help": "how many of the last layers with weights a client keeps"}
    )

    def stays(self, layout: Layout) -> Array:
        trained = layout.named(np.zeros(layout.weights, bool))
        layers = list(dict.fromkeys(t.layer for t in layout.tensors if t.names[0] in trained))
        if len(layers) <= self.head_layers:
            raise InputError(
                f"strategy=fedper needs a network that trains more than head-layers="
                f"{self.head_layers} layers; frozen ones do not count. Try model=mlp."
            )
        return layout.where(lambda tensor: tensor.layer in layers[-self.head_layers :])
