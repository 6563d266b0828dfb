"""What is fitted before any training, on the rows that each client reserves for that."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from clients.protocol.messages import Setup, SumColumns
from clients.protocol.specs import Array, Scaling, Task
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.cards import ModelCard
from strategies.data_summary import fit_scaling
from strategies.federation import Federation
from strategies.secure_sums import column_totals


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
        self._counts_classes = any(config.class_weight == "balanced" for config in configs)
        self._sums: dict[str, tuple[Array, Array]] = {}
        self._task = cache(self._fit)

    def of(self, config: Config, clients: tuple[str, ...]) -> Task:
        """Go by the reserved rows of these clients; of all, if none are named."""
        return self._task(clients, config.dimension, config.class_weight == "balanced")

    def _fit(self, clients: tuple[str, ...], dimension: int, balanced: bool) -> Task:
        schema = self._setup.schema
        if self._card:
            scalings = self._card.task.scaling, self._card.task.label_scaling
        elif fixed := self._federation.data_summary.descriptions[0].scaling:
            scalings = fixed, Scaling()
        else:
            scalings = fit_scaling(self._reserved(clients)[0], schema, self._setup.data.edition)
        weights: tuple[float, ...] = ()
        if balanced:
            counts = self._reserved(clients)[1].sum(axis=0) + 1  # so that none is 0
            weights = tuple((counts.mean() / counts).tolist())
        return Task(schema.shape or (dimension,), len(schema.classes), *scalings, weights)

    @cached_property
    def _totals(self) -> tuple[Array, Array]:
        return column_totals(self._federation, self._setup, self._counts_classes)

    def _reserved(self, clients: tuple[str, ...]) -> tuple[Array, Array]:
        """Return the two arrays of `ColumnSums`, for these clients."""
        if self._setup.mask_keys and clients:  # every run then has all named clients
            return self._totals
        if not self._sums:
            request = SumColumns(self._setup, self._counts_classes)
            for reply in self._federation.ask(request, everyone=True):
                both = zip(reply.sums, reply.classes, strict=True)
                self._sums |= dict(zip(reply.clients, both, strict=True))
        sums, classes = zip(*(self._sums[n] for n in clients or sorted(self._sums)), strict=True)
        return np.array(sums), np.array(classes)
