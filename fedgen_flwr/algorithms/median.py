"""Yin et al., "Byzantine-Robust Distributed Learning" (ICML 2018)."""

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Round


class Median(Algorithm):
    """The median of each coordinate. Every client counts the same."""

    needs_models = True
    memoryless = True

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        assert round.models is not None
        return np.median(round.models, axis=0), state
