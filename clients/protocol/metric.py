"""A figure that is made from sums, so that no row has to leave a client."""

from abc import ABC, abstractmethod

from clients.protocol.specs import Array, Arrays


class Metric(ABC):
    """A measure beside the risk. Its columns are named after its class, in lower case."""

    @abstractmethod
    def sums(self, outputs: Array, labels: Array) -> Arrays:
        """Client: return sums over its rows, for `outputs` [rows, outputs] and `labels` [rows].

        The outputs are a score for each class, or one number. Labels are class numbers or values.
        """

    @abstractmethod
    def figure(self, sums: Arrays) -> float:
        """Server: return the figure. Each row counts with its weight in the risk, 1 in all."""
