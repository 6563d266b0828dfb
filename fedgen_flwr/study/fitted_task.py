"""What is fitted before any training, on the rows that each client reserves for that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from clients.protocol import bins
from clients.protocol.messages import ColumnSums, Described, Setup, SumColumns
from clients.protocol.specs import MADE_CLIENTS, Array, Scaling, Task
from fedgen_flwr.analysis.by_client import MOST_LISTED_CLIENTS
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.cards import ModelCard
from strategies.data_summary import fit_scaling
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
        is_small_table = 0 < sum(column.width for column in setup.schema.columns) <= _MOST_DESCRIBED
        self._request = SumColumns(
            setup,
            counts_classes=any(config.class_weight == "balanced" for config in configs),
            describes=is_small_table
            and 0 < len(clients) <= MOST_LISTED_CLIENTS
            and not setup.mask_keys,
        )
        self._task, self._ask = cache(self._fit), cache(self._sums)

    def of(self, config: Config, clients: tuple[str, ...]) -> Task:
        """Go by the reserved rows of these clients; of all, if none are named."""
        balanced = config.class_weight == "balanced"
        task = self._task(clients, config.dimension, balanced, config.family.needs_bins)
        if config.family.needs_columns:
            has_sites = bool(clients) and config.client_column != MADE_CLIENTS
            task = replace(task, columns=self._setup.schema.columns, has_sites=has_sites)
        return task

    def described(self) -> list[Described]:
        """Return the table that describes the named clients. It comes with the sums for scaling."""
        replies = self._ask(self._request, False) if self._request.describes else ()
        return [entry for reply in replies for entry in reply.described]

    def _fit(
        self, clients: tuple[str, ...], dimension: int, balanced: bool, has_bins: bool
    ) -> Task:
        schema = self._setup.schema
        if self._card:
            scalings = self._card.task.scaling, self._card.task.label_scaling
        elif fixed := self._federation.data_summary.descriptions[0].scaling:
            scalings = fixed, Scaling()
        else:
            scalings = fit_scaling(self._reserved(clients)[0], schema)
        task = Task(schema.shape or (dimension,), len(schema.classes), *scalings)
        task = replace(task, integers=self._setup.data.inputs == "integers")
        if balanced:
            counts = self._reserved(clients)[1].sum(axis=0) + 1  # so that none is 0
            task = replace(task, class_weights=tuple((counts.mean() / counts).tolist()))
        if has_bins:
            edges = self._bin_edges(clients, task.scaling)
            task = replace(task, edges=edges, categories=schema.category_inputs)
        return task

    def _bin_edges(
        self, clients: tuple[str, ...], scaling: Scaling
    ) -> tuple[tuple[float, ...], ...]:
        def count_on(grid: bins.Grid) -> Array:
            request = SumColumns(self._setup, grid=grid, clients=clients)
            return np.sum([reply.cells for reply in self._sums(request, self._masks(clients))], 0)

        grid = bins.first_grid(self._setup.schema, scaling)
        for _ in range(bins.GRIDS - 1):
            grid = bins.finer_grid(grid, count_on(grid))
        return bins.bin_edges(grid, count_on(grid), self._setup.schema, scaling)

    def _masks(self, clients: tuple[str, ...]) -> bool:
        """Under secure sums every run has all named clients. Dealt ones have no slices."""
        return bool(self._setup.mask_keys and clients)

    def _sums(self, request: SumColumns, is_masked: bool) -> list[ColumnSums]:
        if is_masked:
            return [column_totals(self._federation, request)]
        return self._federation.ask(request, everyone=True)

    def _reserved(self, clients: tuple[str, ...]) -> tuple[Array, Array]:
        """Return the first two arrays of `ColumnSums`, for these clients."""
        is_masked = self._masks(clients)
        by_client = {
            name: own
            for reply in self._ask(self._request, is_masked)
            for name, *own in zip(reply.clients, reply.sums, reply.classes, strict=True)
        }
        names = clients if clients and not is_masked else sorted(by_client)
        sums, classes = zip(*map(by_client.__getitem__, names), strict=True)
        return np.array(sums), np.array(classes)
