"""One run at the node that measures it: its clients' rows, their weights, and its model."""

from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from clients.data.split.dealing import deal_rows
from clients.data.split.partitioners import split_rows
from clients.data.split.pool import Rows
from clients.data.split.row_sets import row_sets
from clients.data.split.synthetic import COMMON
from clients.jobs import make_job
from clients.learners.base import Learner
from clients.protection import small_counts
from clients.protocol.arrays import Array, read_only
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest
from clients.protocol.model import Layout
from clients.protocol.run import RowSet, is_split
from clients.protocol.statistic import Sample
from clients.visits import Client, Cut, Visit
from clients.workspace import Workspace

Samples: TypeAlias = dict[RowSet, Sample]
_NO_ROWS = np.zeros(0, np.int64)
_MOST_BATCHES_FOR_BUFFERS = 100


class RunAtNode:
    """Implements `statistic.Host` for the run with this number in a request."""

    def __init__(self, workspace: Workspace, request: RoundRequest, number: int) -> None:
        self.workspace, self.request, self.number = workspace, request, number
        self.run, self.given = request.runs[number], request.given[number]
        self.places = request.assignments.of_run(number)
        self.clients = request.assignments.take(self.places)
        self.names = [request.names[client] for client in self.clients.client.tolist()]
        self.due = self.run.due_in(request.round)
        self.is_final, self.is_masked = self.run.is_final(request.round), bool(request.masking)
        self.min_count, self.policy = workspace.min_count, workspace.site.policy
        self.least_alone = workspace.least_alone(request.masking)
        self.admits_revealing = not self.policy or self.policy.revealing_models
        self.has_small_counts = False
        """Whether a lone site has raised or withheld something."""

    @cached_property
    def table(self) -> Rows:
        """All the rows that the sets are positions in."""
        table = self.workspace.dealt(self.run).rows if self.has_model else self.workspace.rows
        assert table
        return table

    @property
    def learner(self) -> Learner:
        """The run's learner."""
        return self.workspace.learner(self.run)

    @property
    def has_model(self) -> bool:
        """False if the run only names rows to measure, before any run is planned."""
        return bool(self.run.training.model)

    def sets_for(self, model: str) -> list[RowSet]:
        """Return the sets that are due to be measured with this kind of model."""
        return list(
            dict.fromkeys(name for one in self.due if one.model == model for name in one.sets)
        )

    def samples_for(self, model: str) -> Samples:
        """Return the rows of those sets, not yet scored."""
        return {name: self.sample(name, self.rows(name)) for name in self.sets_for(model)}

    def rows(self, name: RowSet) -> list[Array]:
        """Return each client's rows in a set. A group's first row stands for the group."""
        if not self.has_model or name == RowSet.ALL:
            return self._unplanned_rows(name)
        if name == RowSet.DEALT:
            parts = zip(self.rows(RowSet.TRAINED), self.rows(RowSet.HELD_OUT), strict=True)
            return [np.concatenate(own) for own in parts]
        found = [sets.get(name, _NO_ROWS) for sets in self._sets]
        if self.policy:
            for rows in found:
                self.workspace.site.check_scored(len(rows))
        return found

    @cached_property
    def _sets(self) -> list[dict[RowSet, Array]]:
        rows_of, clients = self.workspace.dealt(self.run).rows_of, self.clients
        columns = np.column_stack([clients.rows, clients.shards, clients.shard, clients.seen])
        return [
            row_sets(self.run, name, rows_of(name, n), *progress)
            for name, (n, *progress) in zip(self.names, columns.tolist(), strict=True)
        ]

    def _unplanned_rows(self, name: RowSet) -> list[Array]:
        pool, site, deal = self.workspace.pool, self.workspace.site, self.run.deal
        assert pool
        if is_split(deal.partition):
            parts = split_rows(pool, deal, self.run.trial)
            return [parts[name] for name in self.names]
        if deal.partition != "natural":
            rows_of = deal_rows(pool, deal, self.run.trial, self.workspace.known)
            return [rows_of(client, deal.n).train for client in self.names]
        if name == RowSet.ALL:
            return [np.union1d(pool.clients[own], pool.reserved[own]) for own in self.names]
        if site.unseen:
            raise InputError("This site only evaluates (role='unseen'), and reserves no rows.")
        slices = [pool.reserved[client] for client in self.names]
        site.check_slice(min(map(len, slices)))
        return slices

    def weights(self, name: RowSet, sizes: Array) -> Array:
        """Return how much each client counts in a total over a set, of which it has `sizes`."""
        if name == RowSet.UNSEEN:
            return (sizes if self.run.by_size else sizes > 0).astype(float)
        weights = sizes.astype(float) if self.run.pools_rows else self.clients.weight * (sizes > 0)
        if name == RowSet.HELD_OUT and not self.run.counts_undrawn:
            return weights * (self.clients.seen > 0)
        return weights

    def sample(self, name: RowSet, dealt: list[Array]) -> Sample:
        """Return each client's `dealt` rows. Scoring adds the losses and the outputs."""
        sizes, firsts = np.array([len(own) for own in dealt]), np.concatenate(dealt)
        rows, table = self.table.members(firsts), self.table
        groups = table.groups.sizes(firsts) if table.groups else None
        values = {"index": rows, "labels": table.y[rows]}
        weights, schema = self.weights(name, sizes), self.request.setup.schema
        return Sample(name, schema, values, {}, sizes, weights, groups, self)

    def with_inputs(self, sample: Sample) -> Sample:
        """Return a sample that also has its rows' inputs, and says whose each row is."""
        rows = sample.values["index"]
        values = sample.values | {"inputs": self.table.x[rows]}
        if (people := self.workspace.whose(rows)) is not None:
            values["people"] = people
        return replace(sample, values=values)

    def with_small_count_raised(self, errors: Array, groups: Array | None) -> Array:
        if not self.least_alone:
            return errors
        found = small_counts.raised(errors, groups, self.least_alone)
        self.has_small_counts |= not np.array_equal(found, errors, equal_nan=True)
        return found

    @property
    def model(self) -> Array:
        return self.request.models[self.number]

    @property
    def layout(self) -> Layout:
        return self.learner.layout

    def predict(self, inputs: Array) -> Array:
        x = self.workspace.encoder(self.run)(inputs)
        return self.learner.predict(self.model[None], x)[0]

    def are_in(self, rows: Sample, name: RowSet) -> Array:
        return np.isin(rows.values["index"], self.table.members(np.concatenate(self.rows(name))))

    def calibrated(self, client: int) -> Array:
        most = _MOST_BATCHES_FOR_BUFFERS * self.run.training.batch_size
        rows = self._sets[client][RowSet.TRAINED][:most]
        self.workspace.site.check_shard(len(rows))
        model = self.learner.calibrate(self.job(client, rows))
        return np.asarray(model[self.layout.part("buffers")], np.float64)

    def optima(self) -> tuple[Array, Array]:
        truth = self.workspace.dealt(self.run).optima
        return np.array([truth[name] for name in self.names]), truth[COMMON]

    def job(self, client: int, units: Array) -> Job:
        """Return a job outside the schedule: the global model, on some of a client's dealt rows."""
        inputs, rows = self.workspace.encoded(self.run), self.table.members(units)
        inputs.prepare(rows)
        shard = Shard(read_only(inputs.take(rows)), read_only(self.table.y[rows]))
        owner, groups = Client(self.names[client], self.run, rows, units), self.table.groups
        cut = Cut(np.arange(len(rows)), groups=groups.sizes(units) if groups else None)
        visit = Visit(self.places.start + client, self.number, 0.0, owner, cut)
        return make_job(self.request, visit, shard, self.model.copy(), self.layout)
