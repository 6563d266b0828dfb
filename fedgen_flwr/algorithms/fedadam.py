"""Algorithm 2 of Reddi et al., "Adaptive Federated Optimization" (ICLR 2021)."""

from dataclasses import dataclass, field

import numpy as np

from clients.protocol.ranges import Momentum, Positive
from fedgen_flwr import Algorithm, Array, Arrays, Round

BETA_2 = 0.99


@dataclass(frozen=True)
class FedAdam(Algorithm):
    """Adam on the mean update Δ. Unlike Flower's `FedAdam`, it has no bias correction.

    m = β₁ m + (1 - β₁) Δ and v = β₂ v + (1 - β₂) Δ², from m = 0 and v = τ²; then the model moves
    by lr * m / (√v + τ).
    """

    server_lr: Positive = field(default=0.003, metadata={"help": "the server's step size"})
    server_momentum: Momentum = field(
        default=0.9, metadata={"help": "the decay β₁ of the mean update"}
    )
    server_epsilon: Positive = field(default=1e-4, metadata={"help": "the adaptivity τ"})

    def init(self, model: Array) -> Arrays:
        return {"m": np.zeros(len(model)), "v": np.full(len(model), self.server_epsilon**2)}

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        delta = round.mean - round.model
        m = self.server_momentum * state["m"] + (1 - self.server_momentum) * delta
        v = self._second_moment(state["v"], delta**2)
        step = self.server_lr * m / (np.sqrt(v) + self.server_epsilon)
        return round.model + step, {"m": m, "v": v}

    def _second_moment(self, v: Array, squares: Array) -> Array:
        return BETA_2 * v + (1 - BETA_2) * squares
