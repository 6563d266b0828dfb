"""Runs that are trained together, and all that the server knows of them."""

from collections.abc import Callable, Sequence

import numpy as np

from clients.protocol.algorithm import Algorithm
from clients.protocol.arrays import Array
from clients.protocol.messages import NO_SHARD, Assignments, Setup
from clients.protocol.model import Layout
from clients.protocol.plugins import overrides
from clients.protocol.run import Plugin
from strategies import turnout
from strategies.progress import RunProgress, StackProgress
from strategies.schedule import Plan


class DivergedError(Exception):
    """One run cannot go on. The others of its stack do."""


class Stack:
    """Runs with one layout and one order of visits. The repeats of a run follow it directly."""

    progress: StackProgress

    def __init__(
        self,
        setup: Setup,
        plans: Sequence[Plan],
        layout: Layout,
        make: Callable[[Plugin], Algorithm],
    ) -> None:
        self.setup, self.plans, self.layout = setup, plans, layout
        self.rounds = max(plan.run.rounds for plan in plans)
        built = {plugin: make(plugin) for plugin in {plan.algorithm for plan in plans}}
        self.algorithms = [built[plan.algorithm] for plan in plans]
        self.names = tuple(sorted({name for plan in plans for name in plan.clients + plan.unseen}))
        self._numbers = {name: index for index, name in enumerate(self.names)}
        sizes = [len(plan.clients) + len(plan.unseen) for plan in plans]
        self._firsts = np.cumsum([0, *sizes]).tolist()
        self._run = np.repeat(np.arange(len(plans)), sizes)
        self._client = np.array(
            [self._numbers[name] for plan in plans for name in plan.clients + plan.unseen]
        )
        self._rows = np.array([n for plan in plans for n in plan.rows + (0,) * len(plan.unseen)])
        self._weight = np.concatenate([np.pad(p.weights, (0, len(p.unseen))) for p in plans])

    def begin(self, models: Array, dropped: tuple[str, ...]) -> None:
        """Start from first models, [runs, parameters], without the clients that were dropped."""
        trained = models[:, self.layout.trained].astype(np.float64)
        runs = [
            RunProgress(a.init(model)) for a, model in zip(self.algorithms, trained, strict=True)
        ]
        self.progress = StackProgress(np.array(models, np.float32), runs, dropped=dropped)
        for number, plan in enumerate(self.plans):
            if plan.run.fault or overrides(self.algorithms[number], Algorithm, "select"):
                runs[number].visits = np.zeros(len(plan.clients), int)
            self.keep_model(number, 0)

    def keep_model(self, number: int, round_: int) -> None:
        """Keep a run's model if its plan asks for that after this round."""
        if round_ in self.plans[number].kept_rounds:
            model = self.progress.models[number].copy()
            self.progress.runs[number].kept_models[str(round_)] = model

    def assignments(self, round_: int) -> Assignments:
        """Return what the clients of the unfinished runs are to do in a round."""
        scored, parts = self.scored(round_ - 1), []
        for number, (plan, run) in enumerate(zip(self.plans, self.progress.runs, strict=True)):
            if round_ <= plan.run.rounds + 1 and not run.is_stopped:
                parts.append(self._schedule(number, round_, is_scored=scored[number]))
        index, shards, shard, seen = np.concatenate([np.zeros((4, 0), int), *parts], axis=1)
        assignments = Assignments(
            self._run[index],
            self._client[index],
            self._rows[index],
            self._weight[index],
            shards,
            shard,
            seen,
        )
        gone = self.dropped(assignments)
        shard[gone], seen[gone] = NO_SHARD, 0
        return assignments

    def _schedule(self, number: int, round_: int, *, is_scored: bool) -> Array:
        """Return [4, clients]: a run's clients among the stack's, and their `Plan.shards_in`.

        Only the clients that train are listed, unless the run is to be scored.
        """
        plan, run, first = self.plans[number], self.progress.runs[number], self._firsts[number]
        only_drawn = plan.sampled and run.visits is None and not is_scored
        if only_drawn:
            listed = first + plan.drawn_in(round_)
        else:
            listed = np.arange(first, self._firsts[number + 1])
        if run.visits is None:
            shards = plan.shards_in(round_, only_drawn=only_drawn)
        else:
            algorithm = self.algorithms[number]
            shards = turnout.shards_in(plan, algorithm, run.server_state, run.visits, round_)
        table, training = np.empty((4, len(listed)), int), len(plan.clients)
        table[0] = listed
        table[1:, training:] = [[1], [NO_SHARD], [0]]  # the unseen clients follow the others
        table[1, :training], table[2, :training], table[3, :training] = shards
        return table[:, table[2] != NO_SHARD] if run.visits is not None and not is_scored else table

    def dropped(self, assignments: Assignments) -> Array:
        """Mark the assignments of the clients that the study goes on without."""
        gone = [self._numbers[name] for name in self.progress.dropped if name in self._numbers]
        return np.isin(assignments.client, gone)

    def places(self, number: int, clients: Array) -> Array:
        """Return where some clients, by their positions in `names`, are in a run's `clients`."""
        first = self._firsts[number]
        return self._client[first : first + len(self.plans[number].clients)].searchsorted(clients)

    def scored(self, round_: int) -> Array:
        """Mark the runs whose model after this round is to be scored."""
        due = [round_ == plan.run.last_scored or round_ in plan.evaluate_at for plan in self.plans]
        has_rows = [bool(plan.run.measurements) for plan in self.plans]
        runs = self.progress.runs
        has_trained = [run.visits is None or run.visits.any() for run in runs]
        return np.array(due) & has_rows & has_trained & [not run.is_stopped for run in runs]
