"""Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution" (2019)."""

from dataclasses import dataclass, field

import numpy as np

from clients.protocol.ranges import Momentum, Positive
from fedgen_flwr import Algorithm, Array, Arrays, Round


@dataclass(frozen=True)
class FedAvgM(Algorithm):
    """SGD with momentum β on the mean update Δ: v = β v + Δ, and the model moves by lr * v."""

    server_lr: Positive = field(default=1.0, metadata={"help": "the server's step size"})
    server_momentum: Momentum = field(default=0.9, metadata={"help": "the server's momentum"})

    def init(self, model: Array) -> Arrays:
        return {"velocity": np.zeros(len(model))}

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        velocity = self.server_momentum * state["velocity"] + (round.mean - round.model)
        return round.model + self.server_lr * velocity, {"velocity": velocity}
