"""The sign-flipping attack, as in Blanchard et al. (NeurIPS 2017)."""

from dataclasses import dataclass, field

from clients.protocol.ranges import Positive
from fedgen_flwr import Array, Fault, Job


@dataclass(frozen=True)
class Opposite(Fault):
    """A faulty client trains as usual, and sends the opposite of its update."""

    boost: Positive = field(default=1.0, metadata={"help": "the factor on the opposite update"})

    def tamper(self, job: Job, step: Array) -> Array:
        return -self.boost * step
