"""Clients that are often away, so that the others shape the model."""

from dataclasses import dataclass, field

from clients.protocol.ranges import Share
from fedgen_flwr import Draw, Fault


@dataclass(frozen=True)
class Dropout(Fault):
    """A faulty client misses each round by chance. No other client takes its place."""

    absence: Share = field(default=0.8, metadata={"help": "the chance of missing a round"})

    def chance_of_absence(self, draw: Draw) -> float:
        return self.absence
