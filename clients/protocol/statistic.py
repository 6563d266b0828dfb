"""Whatever a client computes beside training: sums over its rows, which the server adds up."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np

from clients.protocol.arrays import Array, Arrays, add_to, group_means, read_only
from clients.protocol.data import Column, Schema
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import fold
from clients.protocol.messages import Assignments, Sums
from clients.protocol.model import Layout, Task
from clients.protocol.run import Measurement, RowSet, Run

WEIGHT, SQUARED_WEIGHTS = "(weight)", "(squared weights)"
"""Two sums over the rows' weights, which travel with a statistic's own sums."""
LARGE_CLASSES = "large classes"
"""In `RoundRequest.given`: the sets in which no class is small among all sites together."""
Limits: TypeAlias = tuple[float, float]
"""The lowest and the highest value that a figure can have."""


class Reveals(StrEnum):
    """What a statistic's sums are made of. A site protects them, and logs them, by this alone.

    Attributes:
        ERRORS: The model's errors.
        LOSSES: Its other losses, such as the cross-entropy.
        LABELS: The labels.
        HITS: The right and the wrong predictions within each class.
        SCORES: The model's outputs, together with the labels.
        HISTOGRAM: The same, in bins that are merged until each has enough people.
        COLUMNS: The inputs, after the statistic itself has applied the cell rule.
        INPUTS: The inputs.
        ROWS: So much of the inputs that single rows could be rebuilt.
    """

    ERRORS = "errors"
    LOSSES = "losses"
    LABELS = "labels"
    HITS = "hits"
    SCORES = "scores"
    HISTOGRAM = "histogram"
    COLUMNS = "columns"
    INPUTS = "inputs"
    ROWS = "rows"


class Host(Protocol):
    """One run at the node that measures it. Not a public interface.

    Attributes:
        clients: The run's assignments at this node.
        given: What the server has worked out for the run's measurements, by their names.
        is_final: Whether the request is about the run's last model, or about no model.
        min_count: That of the site's policy, or the study's if that is higher.
        least_alone: The `min-count` that the site must keep by itself, for want of masks; or 0.
        admits_revealing: False if the site's policy forbids models that give rows away.
    """

    run: Run
    clients: Assignments
    given: Sums
    is_final: bool
    is_masked: bool
    min_count: int
    least_alone: int
    admits_revealing: bool

    def with_small_count_raised(self, errors: Array, groups: Array | None) -> Array:
        """Return errors of 0 and 1 [rows] in which a lone site's small count is raised."""

    @property
    def model(self) -> Array:
        """The global model, [parameters]."""

    @property
    def layout(self) -> Layout:
        """How the model's parameters lie."""

    def predict(self, inputs: Array) -> Array:
        """Return the global model's outputs for raw inputs, [rows, outputs]."""

    def are_in(self, rows: "Sample", name: RowSet) -> Array:
        """Mark the rows of a sample that are in another set too."""

    def calibrated(self, client: int) -> Array:
        """Return the global model's buffers as estimated on one client's trained rows."""

    def optima(self) -> tuple[Array, Array]:
        """Return the best linear model of each client, and of all clients, of made-up data."""


@dataclass(frozen=True)
class Sample:
    """The rows that a statistic sums. All arrays are read-only, and have one entry for each row.

    A plug-in uses `labels`, `outputs`, `risk`, `inputs`, `column` and `has`. The rest is ours.

    Attributes:
        values: The labels, the outputs, the inputs, the people and each loss, as far as needed.
        sizes: [clients], how many rows or groups each client has. They follow one another.
        weights: [clients], how much each client counts in a total.
        groups: The size of each group, under `group-column`.
    """

    name: RowSet
    schema: Schema
    values: Arrays
    losses: Arrays
    sizes: Array
    weights: Array
    groups: Array | None = None
    measured_by: Host | None = None

    @property
    def labels(self) -> Array:
        """Class numbers, or the values of a regression."""
        return self.values["labels"]

    @property
    def outputs(self) -> Array:
        """[rows, outputs]: the model's score for each class, or its one number."""
        return self.values["outputs"]

    @property
    def risk(self) -> Array:
        """1 for a wrong class and 0 for the right one; for a regression, the squared error."""
        return self.losses["risk"]

    @property
    def inputs(self) -> Array:
        """[rows, ...] in their own units. A table has NaN for a missing value."""
        if "inputs" not in self.values:
            raise InputError(
                "A statistic reads the inputs, and does not declare that. Give its class "
                "`reveals = Reveals.INPUTS`."
            )
        return self.values["inputs"]

    def column(self, name: str) -> Array:
        """Return a table's column of numbers as the file has them, with NaN for a gap."""
        column, values = self._column(name)
        if column.categories:
            raise InputError(
                f"A statistic reads {name!r} as numbers, and it has categories. Ask for one, as in "
                f"rows.has({name!r}, {column.categories[0]!r})."
            )
        # Through their shortest spelling, so that single precision's 9.1 becomes the user's 9.1.
        distinct, places = np.unique(values[:, 0], return_inverse=True)
        return distinct.astype(str).astype(np.float64)[places]

    def has(self, name: str, category: str) -> Array:
        """Mark the rows that have a category in a table's column, whatever its letter case."""
        column, values = self._column(name)
        is_meant = [fold(known) == fold(str(category)) for known in column.categories]
        if not any(is_meant):
            raise InputError(
                f"A statistic asks for the category {category!r} of {name!r}, which has "
                f"{listing(column.categories) or 'numbers'}. A rare category is not an input."
            )
        return np.asarray((values[:, is_meant] == 1).any(axis=1))

    def _column(self, name: str) -> tuple[Column, Array]:
        for column, start in zip(self.schema.columns, self.schema.starts, strict=True):
            if column.name == fold(name):
                return column, self.inputs[:, start : start + column.value_width]
        names = listing(column.name for column in self.schema.columns) or "not from a table"
        raise InputError(f"A statistic reads the column {name!r}. The inputs are {names}.")

    @property
    def host(self) -> Host:
        """The run and the node that these rows belong to."""
        assert self.measured_by
        return self.measured_by

    @property
    def people(self) -> Array | None:
        """Whose each row is, for the cell rule; None if every row is one person."""
        return self.values.get("people")

    @property
    def first_rows(self) -> Array:
        """Where each group's first row is."""
        if self.groups is None:
            return np.arange(len(self.labels))
        return np.cumsum(self.groups) - self.groups

    @property
    def _group_weights(self) -> Array:
        return np.repeat(self.weights / np.maximum(self.sizes, 1), self.sizes)

    @cached_property
    def row_weights(self) -> Array:
        """Each client's weight, divided among its groups, and each group's among its rows."""
        weights = self._group_weights
        return weights if self.groups is None else np.repeat(weights / self.groups, self.groups)

    @cached_property
    def weight_sums(self) -> Arrays:
        """The sums of the groups' weights and of their squares."""
        squares = self.weights**2 @ (1 / np.maximum(self.sizes, 1))
        return {WEIGHT: self.weights.sum(), SQUARED_WEIGHTS: squares}

    def pooled(self) -> "Sample":
        """Return the same rows, where each row or group of a client that counts weighs 1."""
        return replace(self, weights=self.sizes * (self.weights > 0))

    def take(self, rows: Array | slice, groups: Array | None = None) -> "Sample":
        """Return a sample of one client, which has some of these rows and weighs 1."""
        values = {name: read_only(array[rows]) for name, array in self.values.items()}
        losses = {name: read_only(array[rows]) for name, array in self.losses.items()}
        size = len(values["labels"] if groups is None else groups)
        one_client = np.array([size]), np.ones(1), groups
        return Sample(self.name, self.schema, values, losses, *one_client, self.measured_by)

    def clients(self) -> Iterator["Sample"]:
        """Yield each client's rows."""
        first_rows = np.append(self.first_rows, len(self.labels))
        for first, stop in pairwise(np.cumsum([0, *self.sizes])):
            groups = None if self.groups is None else self.groups[first:stop]
            yield self.take(slice(first_rows[first], first_rows[stop]), groups)

    def client_means(self, values: Array) -> Array:
        """Return each client's mean of values [rows]; NaN if it has no rows."""
        means, has_rows = np.full(len(self.sizes), np.nan), self.sizes > 0
        starts = (np.cumsum(self.sizes) - self.sizes)[has_rows]
        sums = np.add.reduceat(group_means(values, self.groups), starts, dtype=np.float64)
        means[has_rows] = sums / self.sizes[has_rows]
        return means

    def weighted_sum(self, values: Array) -> Array:
        """Return the clients' means of values [rows], each times the client's weight, added up."""
        return self.row_weights @ values

    def moments(self, values: Array) -> Array:
        """Return [2, 3]: the sums of each group's weight and its square, times 1, v and v²."""
        powers = np.vander(group_means(values.astype(float), self.groups), 3, increasing=True)
        weights = self._group_weights
        return np.array([weights, weights**2]) @ powers

    @classmethod
    def made_up(cls, schema: Schema, task: Task) -> "Sample":
        """Return rows to try a statistic on: each class predicted right, and then each wrong."""
        labels = np.arange(task.classes) if task.classes else np.arange(2.0)
        right, rows = np.eye(len(labels), task.classes or 1), 2 * len(labels)
        typical = np.add(task.scaling.mean, task.scaling.deviation)
        inputs = np.broadcast_to(typical, (rows, *task.shape))
        if schema.columns:
            inputs = inputs.copy()
            for column, start in zip(schema.columns, schema.starts, strict=True):
                if column.marks_gaps:
                    inputs[-1, start : start + column.value_width] = np.nan
        values = {
            "labels": np.tile(labels, 2),
            "outputs": np.concatenate([right, np.roll(right, 1, axis=0)]),
            "inputs": inputs,
        }
        losses = {"risk": np.repeat([0.0, 1.0], len(labels))}
        return cls(RowSet.HELD_OUT, schema, values, losses, np.array([rows]), np.ones(1))


@dataclass(frozen=True)
class Total:
    """A statistic's weighted `sums` over all clients. The rows are worth so many `units`."""

    sums: Arrays
    weight: float
    units: float

    @property
    def means(self) -> Arrays:
        """The sums over rows that weigh 1 in all."""
        return {name: array / self.weight for name, array in self.sums.items()}


Totals: TypeAlias = dict[RowSet, Total]
Figures: TypeAlias = dict[str, float]


def totals_of(measurement: Measurement, sums: Sums) -> Totals:
    """Return a measurement's totals, on the sets that have rows and that no site has withheld."""
    totals = {}
    for rows in measurement.rows:
        sent = sums.get(measurement.key(rows), {})
        own = {name: np.asarray(array, float) for name, array in sent.items()}
        if (weight := float(own.pop(WEIGHT, 0))) > 0:
            units = weight**2 / float(own.pop(SQUARED_WEIGHTS))  # after Kish
            totals[rows] = Total(own, weight, units)
    return totals


def totals_named(name: str, run: Run, sums: Sums) -> Totals:
    """Return the totals of a run's measurement with this name; nothing if it has none."""
    return next((totals_of(one, sums) for one in run.measurements if one.name == name), {})


class Statistic:
    """Figures that are made from sums over rows, so that no row has to leave a client.

    Define `reveals`, `sums` and `result`. A dataclass offers its fields as keys.

    Attributes:
        reveals: What the sums are made of. A subclass that changes them must declare it again.
        title: What a site's log says has left, if the trait's own words are not enough.
        needs_probabilities: If so, it is measured only for models whose outputs are log odds.
        limits: The lowest and the highest value that its figures can have.
        needs_outputs: False spares the node computing `Sample.outputs`.
    """

    reveals: Reveals
    title: str = ""
    needs_probabilities: bool = False
    limits: Limits = (-math.inf, math.inf)
    needs_outputs: bool = True

    def sums(self, rows: Sample) -> Arrays:
        """Client: return sums over some rows, with the same names and shapes for any rows."""
        raise InputError(f"The statistic {type(self).__name__} has no method `sums`. Write one.")

    def result(self, means: Arrays, units: float) -> Figures:
        """Server: return figures by name, and under `<name>_se` any standard errors.

        Each row counts in `means` with its weight in the risk, 1 in all. The rows are worth so
        many `units` of equal weight.
        """
        return {}

    def add_up(self, rows: Sample) -> Arrays:
        """Client: return the weighted sums over all of a node's clients. Not a public interface."""
        order = np.argsort(rows.row_weights, kind="stable")
        weights, starts = np.unique(rows.row_weights[order], return_index=True)
        totals: Arrays = {}
        for weight, alike in zip(weights, np.split(order, starts[1:]), strict=True):
            if weight > 0:
                add_to(totals, self.sums(rows.take(alike)), weight)
        faulty = [name for name, sums in totals.items() if np.isnan(sums).any()]
        if faulty and "inputs" in rows.values and np.isfinite(rows.risk).all():
            raise InputError(
                f"The sum {faulty[0]!r} of the statistic {type(self).__name__} is NaN. A gap in a "
                "table is NaN, so leave such rows out of that sum."
            )
        return totals

    def by_client(self, rows: Sample) -> Arrays:
        """Client: return each client's own figures, [clients, ...]. Not a public interface."""
        columns: Arrays = {}
        for at, own in enumerate(rows.clients()):
            if rows.losses and not rows.weights[at]:  # the model's risk leaves this client out
                continue
            for name, value in self.of_client(own).items():
                if name not in columns:
                    columns[name] = np.full((len(rows.sizes), *np.shape(value)), np.nan)
                columns[name][at] = value
        return columns

    def of_client(self, rows: Sample) -> Mapping[str, Any]:
        """Client: return the figures of one client's rows. Not a public interface."""
        return self.result(self.add_up(rows), float(rows.sizes[0]))

    def needs(self) -> Measurement | None:
        """Server: return what to measure first, of the last model. Not a public interface."""
        return None

    def given(self, total: Arrays, schema: Schema) -> Arrays:
        """Server: return what sites get of a total that is needed. Not a public interface."""
        return total

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        """Server: return further figures, by their whole column names. Not a public interface.

        They may draw on several sets, and on the `figures` of the measurements before.
        """
        return {}
