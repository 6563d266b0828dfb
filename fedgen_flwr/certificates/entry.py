"""A run in its study: as it is planned, and once it has finished, with what it came to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.messages import ROWS
from clients.protocol.run import RowSet
from clients.protocol.statistic import Figures, Totals, totals_named
from fedgen_flwr.certificates.about import About
from fedgen_flwr.config.evaluation import trained_rows
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.setting import Setting
from strategies.progress import RunProgress
from strategies.schedule import Plan


@dataclass(frozen=True)
class Entry:
    """A planned run.

    Attributes:
        extra: The kind of a run that only serves for comparison. Its number is negative.
        candidates: Under `tune`, the numbers of the runs among which one is picked, with its own.
        compared_with: Those of them that are compared as they train, and so must share a stack.
        progress, model: What it came to, with its last model. Both are empty until it finishes.
        repeats: If it is the first of its repeats, what all of them came to.
    """

    number: int
    setting: Setting
    plan: Plan
    extra: str = ""
    candidates: tuple[int, ...] = ()
    compared_with: tuple[int, ...] = ()
    progress: RunProgress = field(default_factory=lambda: RunProgress({}))
    model: Array = field(default_factory=lambda: np.zeros(0))
    repeats: Sequence[RunProgress] = ()

    @property
    def config(self) -> Config:
        """The keys of its setting."""
        return self.setting.config

    @cached_property
    def trained_rows(self) -> int:
        """How many rows its clients step through in all."""
        return trained_rows(self.config, self.plan.rows)

    @property
    def stands_for_a_row(self) -> bool:
        """Whether runs.csv will have a row for it, or for the candidate picked in its place."""
        return not self.extra and (not self.candidates or self.candidates[0] == self.number)

    def kind(self, *, by_features: bool) -> object:
        """Return what runs must have in common to be trained together in one stack."""
        training, algorithm = self.plan.run.training, self.setting.algorithm
        is_its_own = self.plan.algorithm == self.setting.plugin  # a baseline has FedAvg
        server = algorithm.needs_models and is_its_own, algorithm.is_opaque and is_its_own
        features = (training.gamma, training.seed) if by_features else ()
        layout = tuple(vars(self.setting.model.layout).values())
        return layout, self.plan.order, server, features

    @property
    def figures(self) -> Figures:
        """The figures of the last model that was scored."""
        return self.progress.history[-1]

    def totals(self, name: str) -> Totals:
        """Return that model's totals of the measurement with this name, if it has one."""
        return totals_named(name, self.plan.run, self.progress.sums)

    def clients(self, rows: RowSet) -> Array:
        """Mark the clients that the risk on a set of rows is about."""
        visits = self.plan.visits if self.progress.visits is None else self.progress.visits
        return (visits > 0) | (rows == RowSet.HELD_OUT and self.plan.run.counts_undrawn)

    def sizes(self, rows: RowSet) -> Array:
        """Return the size of a set of rows at each client that its risk is about."""
        return self.progress.by_client[ROWS][rows][: len(self.plan.clients)][self.clients(rows)]

    def weights(self, rows: RowSet) -> Array:
        """Return the weight of each client that the risk on a set of rows is about."""
        return self.plan.weights[self.clients(rows)]

    @property
    def loss(self) -> str:
        """The name of the loss between 0 and 1 that the bounds are about."""
        return "risk" if self.plan.run.task.classes else "beyond_tolerance"

    def about(self, rows: RowSet) -> About:
        """Return what a bound on the risk is about, if it comes from this set of rows.

        A split by class leaves rows independent only given their labels, so it is for those labels.
        """
        config, is_held_out = self.config, rows == RowSet.HELD_OUT
        about = About(tolerance=config.error_tolerance)
        if config.population == "test":
            about = replace(about, rows="test split" if is_held_out else "training split")
        by_class = not self.setting.has_independent_clients and config.partition != "unequal"
        if by_class and about.rows != "test split":
            about = replace(about, class_mix="held-out" if is_held_out else "training")
        return about


def grouped(entries: Iterable[Entry], key: Callable[[Entry], object]) -> list[list[Entry]]:
    """Group the runs that have the same key, in the order in which they come."""
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())
