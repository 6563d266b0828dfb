"""Algorithm 2 of Reddi et al., "Adaptive Federated Optimization" (ICLR 2021)."""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Array
from fedgen_flwr.algorithms.fedadam import BETA_2, FedAdam


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """FedAdam with a second moment that changes by at most (1 - β₂) Δ² in a round.

    m = β₁ m + (1 - β₁) Δ and v = v - (1 - β₂) Δ² sign(v - Δ²), from m = 0 and v = τ²; then the
    model moves by lr * m / (√v + τ).
    """

    def _second_moment(self, v: Array, squares: Array) -> Array:
        return v - (1 - BETA_2) * squares * np.sign(v - squares)
