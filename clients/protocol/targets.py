"""The two kinds of thing that a model can predict, with the risk and the constant guess of each."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Target(ABC):
    """What is predicted.

    Attributes:
        name: As a `Family` lists it.
        risk, guess: What its risk and its constant guess are called.
        highest_risk: Certificates need it to be 1.
    """

    name: str
    risk: str
    guess: str
    highest_risk: float

    def __reduce__(self) -> str:
        """Pickle and copy it as its constant below, since targets are compared by identity."""
        return self.name.upper()

    @abstractmethod
    def label_sums(self, y: NDArray[Any], weights: NDArray[Any], classes: int) -> NDArray[Any]:
        """Client: sum what the constant guess needs of labels [rows]."""

    @abstractmethod
    def risk_of_guessing(self, sums: NDArray[Any]) -> float:
        """Server: return the constant guess's risk on those rows."""


class _Classes(Target):
    name, risk, guess, highest_risk = "classes", "error rate", "guessing the commonest class", 1.0

    def label_sums(self, y: NDArray[Any], weights: NDArray[Any], classes: int) -> NDArray[Any]:
        return np.bincount(y, weights, classes)

    def risk_of_guessing(self, sums: NDArray[Any]) -> float:
        return float(1 - sums.max() / sums.sum())


class _Number(Target):
    name, risk, guess, highest_risk = "number", "squared error", "predicting the mean", math.inf

    def label_sums(self, y: NDArray[Any], weights: NDArray[Any], classes: int) -> NDArray[Any]:
        return weights @ np.vander(y, 3, increasing=True)

    def risk_of_guessing(self, sums: NDArray[Any]) -> float:
        _, mean, square = sums / sums[0]
        return max(float(square - mean**2), 0.0)


CLASSES, NUMBER = _Classes(), _Number()
