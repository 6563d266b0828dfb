"""Fixed maps from raw rows to what a learner computes on."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.seeds import Purpose, stream


class Encoder(Protocol):
    """Maps each row on its own. Equal encoders share one cache, so it must be hashable."""

    def __call__(self, x: Array) -> Array:
        """Encode [rows, ...]."""


@dataclass(frozen=True)
class Raw:
    """Leaves rows as they are stored: images stay uint8."""

    def __call__(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Standardise:
    """Scales inputs, and puts the mean in place of a missing one."""

    scaling: Scaling

    def __call__(self, x: Array) -> Array:
        scaled = (x - np.array(self.scaling.mean)) / np.array(self.scaling.deviation)
        scaled[np.isnan(scaled)] = 0
        return scaled.astype(np.float32)


@dataclass(frozen=True)
class FourierFeatures:
    """Random features of standardised inputs, for the kernel exp(-gamma |x - x'|²).

    This is the map of scikit-learn's `RBFSampler`, which takes too long to import for a site
    that starts a new process for every message.
    """

    scaling: Scaling
    count: int
    gamma: float
    seed: int

    def waves(self, inputs: int) -> tuple[Array, Array]:
        """Return the directions [inputs, features] and the phases [features]."""
        return _draw(self.seed, inputs, self.count)

    def __call__(self, x: Array) -> Array:
        inputs = Standardise(self.scaling)(x).reshape(len(x), -1)
        directions, phases = self.waves(inputs.shape[1])
        # In float64, so that a row's features do not depend on the rows multiplied beside it.
        angles = (inputs.astype(np.float64) * np.sqrt(2 * self.gamma)) @ directions
        features = np.add(angles, phases, out=angles).astype(np.float32)
        np.cos(features, out=features)
        features *= np.float32(np.sqrt(2 / self.count))
        return features


@dataclass(frozen=True)
class MixedFeatures(FourierFeatures):
    """Features for the kernel 10 (exp(-gamma |x - x'|²) + gamma <x, x'> / 3).

    The linear term learns a trend among many useless columns from few rows, which the RBF term
    alone cannot. Its inputs are clipped, so that one outlier does not throw a step far off. The
    factor 10 makes the intercept, whose input is 1, move slowly beside the weights.
    """

    CLIP = 5
    FACTOR = np.float32(np.sqrt(10))

    @property
    def linear_factor(self) -> np.float32:
        """What the clipped inputs are multiplied by."""
        return np.float32(np.sqrt(self.gamma / 3))

    def __call__(self, x: Array) -> Array:
        inputs = Standardise(self.scaling)(x).reshape(len(x), -1).clip(-self.CLIP, self.CLIP)
        linear = inputs * self.linear_factor
        features = np.concatenate([super().__call__(x), linear], axis=1)
        features *= self.FACTOR
        return features


@lru_cache(maxsize=2)
def _draw(seed: int, inputs: int, count: int) -> tuple[Array, Array]:
    rng = stream(seed, Purpose.FEATURES)
    return rng.standard_normal((inputs, count)), rng.uniform(0, 2 * np.pi, count)
