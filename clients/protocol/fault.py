"""How some of a simulation's clients misbehave, under any algorithm."""

from collections.abc import Sequence

from clients.protocol.algorithm import Draw
from clients.protocol.arrays import Array
from clients.protocol.job import Job


class Fault:
    """What the faulty clients do. Override any hook; a dataclass offers its fields as keys.

    A fault acts on the training alone. The rows that are scored stay as they are.
    """

    def choose(self, draw: Draw) -> Sequence[int] | Array:
        """Return the faulty clients of a run, as many as are in `draw.drawn`."""
        return draw.drawn

    def chance_of_absence(self, draw: Draw) -> float | Array:
        """Return how likely a faulty client is to miss this round: one number, or [K]."""
        return 0.0

    def prepare(self, job: Job) -> None:
        """Change a faulty client's job in place, before the algorithm's `prepare` sees it."""

    def tamper(self, job: Job, step: Array) -> Array:
        """Return what replaces the step [trained parameters] that the local training took.

        The algorithm's `finish` then takes that for the result of the training.
        """
        return step
