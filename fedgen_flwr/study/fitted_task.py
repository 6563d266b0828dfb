"""What is fitted before any training, on the rows that each client reserves for that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import compress
from typing import Any

import numpy as np

from clients.protocol import bins
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import MADE_CLIENTS, Scaling
from clients.protocol.messages import Setup
from clients.protocol.model import Task
from clients.protocol.run import Measurement, Partition, RowSet
from fedgen_flwr.analysis.breakdowns import MOST_LISTED_CLIENTS
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.statistics import measuring, without_model
from fedgen_flwr.statistics.column_sums import ColumnSums
from fedgen_flwr.statistics.grid_counts import GridCounts
from fedgen_flwr.statistics.site_table import MOST_DESCRIBED, SiteTable, headings
from fedgen_flwr.study import scaling
from strategies.delivery import ask_before_training
from strategies.federation import Federation

_ROUNDING = 1e-14
"""A scatter below this share of the sum of squares is the rounding of their difference."""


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
        self._is_masked = bool(setup.mask_keys) and not federation.data_summary.simulated
        self._least = max(federation.data_summary.min_count, FEWEST_PEOPLE)
        self._counts_classes = any(config.class_weight == "balanced" for config in configs)
        sites = federation.data_summary.site_of
        self._reserving = tuple(name for name in sites if not sites[name].unseen) or ("",)
        self._task = cache(self._fit)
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

    def described(self) -> list[dict[str, Any]]:
        """Return the table that describes the named clients, if they are few and may show it."""
        data, schema = self._federation.data_summary, self._setup.schema
        is_small = 0 < sum(column.width for column in schema.columns) <= MOST_DESCRIBED
        is_hidden = self._setup.mask_keys or any(site.budget for site in data.descriptions)
        if is_hidden or not (is_small and 0 < len(data.clients) <= MOST_LISTED_CLIENTS):
            return []
        table = measuring(SiteTable, by_client=(RowSet.ALL,), model="none")
        found = self._ask(table, data.clients)["entries"]
        named = list(headings(schema, has_groups=bool(self._setup.data.group_column)))
        return [
            {
                "client": name,
                "variable": variable,
                "kind": kind,
                "value": value,
                "deviation": deviation,
            }
            for name, entries in zip(data.clients, found.tolist(), strict=True)
            for (variable, kind), (value, deviation) in zip(named, entries, strict=True)
        ]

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
        counts = measuring(GridCounts, RowSet.RESERVED, model="none")

        def count_on(grid: bins.Grid) -> Array:
            given = {str(at): own for at, own in enumerate(grid)}
            return self._ask(counts, clients or self._reserving, **given)["cells"]

        grid = bins.first_grid(self._setup.schema, units)
        for _ in range(bins.GRIDS - 1):
            grid = bins.finer_grid(grid, count_on(grid))
        return bins.bin_edges(grid, count_on(grid), self._setup.schema, units, self._least)

    def _ask(self, measurement: Measurement, clients: Iterable[str], **given: Array) -> Arrays:
        members = without_model(Partition(partition="natural")), dict.fromkeys(clients, 0)
        found = ask_before_training(self._federation, self._setup, measurement, [members], [given])
        return found[0]

    @cached_property
    def _column_sums(self) -> Arrays:
        """Each client's `ColumnSums`, [clients, ...]. Under masks, all sites are one client."""
        options: Any = {"least": self._least, "counts_classes": self._counts_classes}
        if not self._is_masked:
            each = measuring(ColumnSums, by_client=(RowSet.RESERVED,), model="none", **options)
            return self._ask(each, self._reserving)

        def total(**given: Array) -> Arrays:
            together = measuring(ColumnSums, RowSet.RESERVED, model="none", **options)
            sums = self._ask(together, self._reserving, **given)
            return {name: own[None] for name, own in sums.items()}

        # The counts come first, so that no total is about a few people.
        sums = total(is_safe=~scaling.has_few_people(total(), self._least))
        count, values, squares = sums["moments"][0]
        scatter = squares - values**2 / np.maximum(count, 1)
        sums["moments"][0, 2] = np.where(scatter < _ROUNDING * squares, 0, scatter)
        return sums

    def _reserved(self, clients: tuple[str, ...]) -> Arrays:
        """Return the `ColumnSums` of these clients. An empty tuple means all clients."""
        if self._is_masked or not clients:
            return self._column_sums
        is_wanted = np.isin(self._reserving, clients)
        return {name: own[is_wanted] for name, own in self._column_sums.items()}
