"""A figure that is made from sums, so that no row has to leave a client."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from clients.protocol import histograms
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.errors import InputError
from clients.protocol.plugins import build, declared, overrides, own_fields
from clients.protocol.run import Measurement, RowSet, Run
from clients.protocol.statistic import Figures, Host, Reveals, Sample, Statistic, Totals


class Metric(ABC):
    """A measure beside the risk. Its columns are named after its class, in lower case.

    Attributes:
        needs_probabilities: If so, it is measured only for models whose outputs are log odds.
        limits: The lowest and the highest value that it can have. Intervals stay within them.
    """

    needs_probabilities: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)

    @abstractmethod
    def sums(self, outputs: Array, labels: Array) -> Arrays:
        """Client: return sums over its rows, for `outputs` [rows, outputs] and `labels` [rows].

        The outputs are a score for each class, or one number. Labels are class numbers or values.
        """

    @abstractmethod
    def figure(self, sums: Arrays) -> float:
        """Server: return the figure. Each row counts with its weight in the risk, 1 in all."""

    def standard_error(self, sums: Arrays, units: float) -> float:
        """Server: return the figure's standard error, for rows that are worth so many units.

        Without one, the figure's interval comes from the trials alone.
        """
        return math.nan

    def unbiased(self, sums: Arrays, units: float) -> float:
        """Return the figure, less what chance adds on so few units. Not a public interface."""
        return self.figure(sums)

    def rows_in_bins(self, sums: Arrays) -> Array | None:
        """If all sums are histograms [..., bins], return each bin's rows. Not a public interface.

        FedGen then merges neighbouring bins, so that no score leaves or is stored beside its label.
        """
        return None

    def curve(self, sums: Arrays) -> Array | None:
        """Return [3, points] for the report to draw: x, y and a weight. Not a public interface."""
        return None

    def contrast(self, trained: Arrays, held_out: Arrays) -> float:
        """Return a figure that compares the two sets' sums. Not a public interface."""
        return math.nan


PEOPLE, TARGETS, CURVE = "(people)", "targets", "(curve)"
"""The names of a histogram's people in each bin, of where its bins are merged to, and of curves."""


class OfMetric(Statistic):
    """A metric as the statistic that the core measures. Its columns are called `name`."""

    def __init__(self, metric: Metric, name: str, *, has_curves: bool) -> None:
        self.metric, self._name, self._has_curves = metric, name, has_curves
        self.limits, self.needs_probabilities = metric.limits, metric.needs_probabilities
        self.reveals = Reveals.SCORES if metric.needs_probabilities else Reveals.HITS
        if overrides(metric, Metric, "rows_in_bins"):
            self.reveals = Reveals.HISTOGRAM

    def sums(self, rows: Sample) -> Arrays:
        return self.metric.sums(rows.outputs, rows.labels)

    def result(self, means: Arrays, units: float) -> Figures:
        return {
            self._name: float(self.metric.unbiased(means, units)),
            f"{self._name}_se": float(self.metric.standard_error(means, units)),
        }

    def add_up(self, rows: Sample) -> Arrays:
        """Return the sums, of which a histogram leaves a site only with its bins merged.

        Under masks, the people in each bin come first, without labels. From their total the server
        works out which bins to merge.
        """
        host, sums = rows.host, super().add_up(rows)
        if self.reveals != Reveals.HISTOGRAM or not host.is_final or not sums:
            return sums
        if host.is_masked and self._name in host.given:
            return histograms.moved(sums, host.given[self._name][TARGETS])
        people = {PEOPLE: self._people(super().add_up(rows.pooled()))}
        if host.is_masked:
            return people
        sums |= people
        return self._merged(sums, sums[PEOPLE], host) if host.least_alone else sums

    def of_client(self, rows: Sample) -> Mapping[str, Any]:
        units, host = float(rows.sizes[0]), rows.host
        merged = means = super().add_up(rows)
        draws = self._has_curves and rows.name != RowSet.TRAINED and host.run.task.classes == 2
        if self.reveals == Reveals.HISTOGRAM and (draws or host.least_alone):
            merged = self._merged(means, units * self._people(means), host)
        figures = self.result(merged if host.least_alone else means, units)
        if not draws or units < max(host.min_count, FEWEST_PEOPLE):
            return figures
        curve = self.metric.curve(merged)
        return figures if curve is None else {**figures, CURVE: curve}

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        if not {RowSet.TRAINED, RowSet.HELD_OUT} <= totals.keys():
            return {}
        trained, held_out = totals[RowSet.TRAINED].means, totals[RowSet.HELD_OUT].means
        return {self._name: self.metric.contrast(trained, held_out)}

    def _people(self, sums: Arrays) -> Array:
        return np.asarray(self.metric.rows_in_bins(sums))

    @staticmethod
    def _merged(sums: Arrays, people: Array, host: Host) -> Arrays:
        targets = histograms.targets_for([people], max(host.min_count, FEWEST_PEOPLE))
        return histograms.moved(sums, targets)


def means_of(metric: Metric, rows: Sample) -> Arrays:
    """Return a metric's sums over one client's rows, which weigh 1 in all."""
    return Statistic.add_up(OfMetric(metric, "", has_curves=False), rows)


def figures_of(metrics: Mapping[str, Metric], rows: Sample) -> Figures:
    """Return named metrics of one client's rows, each with its `_se`."""
    figures: Figures = {}
    for name, metric in metrics.items():
        statistic = OfMetric(metric, name, has_curves=False)
        figures |= statistic.result(means_of(metric, rows), float(rows.sizes[0]))
    return figures


def statistic_of(measurement: Measurement) -> Statistic:
    """Make a measurement's statistic or metric. One that declares no trait is refused."""
    made = build(measurement.statistic, Statistic, Metric)
    if isinstance(made, Metric):
        return OfMetric(made, measurement.name, has_curves=RowSet.HELD_OUT in measurement.by_client)
    # As a field, the trait would be a key, which the server could set.
    reveals = declared(made, "reveals", ("sums", "add_up", "by_client", "of_client"))
    if reveals not in tuple(Reveals) or "reveals" in own_fields(type(made)):
        raise InputError(
            f"metrics={measurement.statistic.reference!r} does not declare what its sums reveal. "
            "Give the class that defines `sums` a line such as `reveals = Reveals.INPUTS`, without "
            "a type."
        )
    return made
