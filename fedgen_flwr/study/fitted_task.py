"""What is fitted before any training, on the rows that each client reserves for that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np

from clients.protocol import bins
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import MADE_CLIENTS, Scaling
from clients.protocol.messages import ColumnSums, Described, Setup, SumColumns
from clients.protocol.model import Task
from fedgen_flwr.analysis.by_client import MOST_LISTED_CLIENTS
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.study import scaling
from strategies.federation import Federation
from strategies.secure_sums import column_totals

_MOST_DESCRIBED = 200


class Tasks:
    """Makes each run's `Task`. A first model's `card` brings its own scaling."""

    def __init__(
        self,
        federation: Federation,
        setup: Setup,
        card: ModelCard | None,
        configs: Sequence[Config],
    ) -> None:
        self._federation, self._setup, self._card = federation, setup, card
        clients = federation.data_summary.clients
        self._is_masked = bool(setup.mask_keys) and not federation.data_summary.simulated
        is_small_table = 0 < sum(column.width for column in setup.schema.columns) <= _MOST_DESCRIBED
        self._least = max(federation.data_summary.min_count, FEWEST_PEOPLE)
        self._request = SumColumns(
            setup,
            least=self._least,
            counts_classes=any(config.class_weight == "balanced" for config in configs),
            describes=is_small_table
            and 0 < len(clients) <= MOST_LISTED_CLIENTS
            and not setup.mask_keys,
        )
        self._task, self._ask = cache(self._fit), cache(self._sums)
        self.coarse: set[str] = set()
        """The columns that had too few reserved values for a mean and a deviation."""

    def of(self, config: Config, clients: tuple[str, ...]) -> Task:
        """Fit the scaling and the bins on these clients' reserved rows; with none, on all."""
        balanced = config.class_weight == "balanced"
        fit = "private" if config.is_private else config.solver
        task = self._task(clients, config.dimension, balanced, fit, config.family.needs_bins)
        if config.family.needs_columns:
            has_sites = bool(clients) and config.client_column != MADE_CLIENTS
            task = replace(task, columns=self._setup.schema.columns, has_sites=has_sites)
        return task

    def described(self) -> list[Described]:
        """Return the table that describes the named clients. It comes with the sums for scaling."""
        replies = self._ask(self._request) if self._request.describes else ()
        return [entry for reply in replies for entry in reply.described]

    def _fit(
        self,
        clients: tuple[str, ...],
        dimension: int,
        balanced: bool,
        fit: scaling.Fit,
        has_bins: bool,
    ) -> Task:
        schema = self._setup.schema
        if self._card:
            scalings = self._card.task.scaling, self._card.task.label_scaling
        elif fixed := self._federation.data_summary.descriptions[0].scaling:
            scalings = fixed, Scaling()
        else:
            numbers = self._numbers(clients)
            sums_inputs = fit == "exact" and not has_bins
            scalings = scaling.scalings(numbers.rounded() if sums_inputs else numbers, schema, fit)
        task = Task(schema.shape or (dimension,), len(schema.classes), *scalings)
        task = replace(task, integers=self._setup.data.inputs == "integers")
        if balanced:
            # The model stores the weights, which must not tell the count of a small class.
            counts = self._reserved(clients)["classes"].sum(axis=0)
            added = np.maximum(counts, self._least) - counts
            counts += added
            counts[counts.argmax()] = max(counts.max() - added.sum(), self._least)
            task = replace(task, class_weights=tuple((counts.mean() / counts).tolist()))
        if has_bins:
            edges = self._bin_edges(clients, task.scaling)
            task = replace(task, edges=edges, categories=schema.category_inputs)
        return task

    def _numbers(self, clients: tuple[str, ...]) -> scaling.Numbers:
        data, schema = self._setup.data, self._setup.schema
        if data.dictionary:
            return scaling.declared_numbers(schema, data.declared_label)
        numbers = scaling.fitted_numbers(self._reserved(clients), self._least)
        if schema.columns:
            names = [*(schema.input_names[at] for at in schema.number_inputs), "the label"]
            self.coarse.update(compress(names, numbers.is_coarse))
        return numbers

    def _bin_edges(self, clients: tuple[str, ...], units: Scaling) -> tuple[tuple[float, ...], ...]:
        def count_on(grid: bins.Grid) -> Array:
            request = SumColumns(
                self._setup, summed=(), grid=grid, clients=clients, least=self._least
            )
            return np.sum([reply.cells for reply in self._sums(request)], axis=0)

        grid = bins.first_grid(self._setup.schema, units)
        for _ in range(bins.GRIDS - 1):
            grid = bins.finer_grid(grid, count_on(grid))
        return bins.bin_edges(grid, count_on(grid), self._setup.schema, units, self._least)

    def _sums(self, request: SumColumns) -> list[ColumnSums]:
        if not self._is_masked:
            return self._federation.ask(request, everyone=True)
        if request.summed is None:  # the counts first, so that no total is about a few people
            counted = column_totals(self._federation, replace(request, summed=()))
            is_safe = ~scaling.has_few_people(counted.sums, self._least)
            request = replace(request, summed=tuple(np.flatnonzero(is_safe).tolist()))
        return [column_totals(self._federation, request)]

    def _reserved(self, clients: tuple[str, ...]) -> Arrays:
        """Return `ColumnSums.sums` of these clients. An empty tuple means all."""
        replies = self._ask(self._request)
        names = [name for reply in replies for name in reply.clients]
        is_wanted = np.isin(names, clients if clients and not self._is_masked else names)
        return {
            kind: np.concatenate([reply.sums[kind] for reply in replies])[is_wanted]
            for kind in replies[0].sums
        }
