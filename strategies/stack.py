"""Runs that ride in the same messages, and all that the server knows of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clients.protocol.errors import RunError
from clients.protocol.messages import MarginProbe, Seats, Setup
from clients.protocol.terms import Array, Layout
from strategies import metrics
from strategies.aggregators import Round, State
from strategies.schedule import Plan

BYTES_PER_PARAMETER = 4
_EXPLODED = 1000
"""A regression has diverged if it ends this many times worse than always predicting zero."""


@dataclass
class RunState:
    """What one run has come to. It is plain data, so that a checkpoint is just this.

    Attributes:
        history: A row of figures for each evaluated round.
        kept: The models of the plan's `keep_at` rounds.
        client_sums: The latest evaluation's sums, each [the run's seats].
        margins: The mean over clients of the probed functions of the margins.
        kl, log_ratio: Sums over clients and rounds of the noisy updates' divergences.
        mean_log_ratio: The sum over rounds of the mean update's log density ratio.
        contractions: Round by round, the factor by which the distance to its twin shrank.
        lost: The dropped clients that its latest evaluation lacks.
        failure: Where the run diverged, if it did.
    """

    rule: State
    history: tuple[dict[str, float], ...] = ()
    kept: tuple[Array, ...] = ()
    client_sums: dict[str, Array] = field(default_factory=dict)
    margins: Array | None = None
    bytes_sent: int = 0
    kl: float = 0.0
    log_ratio: float = 0.0
    mean_log_ratio: float = 0.0
    contractions: tuple[float, ...] = ()
    lost: tuple[str, ...] = ()
    failure: str = ""


@dataclass
class StackState:
    """A stack after `exchanges` rounds of messages: `models` is [runs, parameters], float32."""

    models: Array
    runs: Sequence[RunState]
    exchanges: int = 0
    dropped: tuple[str, ...] = ()


@dataclass
class Tally:
    """A round's replies, added up over nodes: see `Trained` and `Scores`. Keys are run numbers."""

    finite: Array
    divergences: Array
    sums: dict[int, Array] = field(default_factory=dict)
    noise: dict[int, Array] = field(default_factory=dict)
    relayed: dict[int, Array] = field(default_factory=dict)
    by_seat: dict[str, Array] = field(default_factory=dict)
    by_run: dict[tuple[str, int], Array] = field(default_factory=dict)
    seat_models: dict[int, Array] = field(default_factory=dict)


class Stack:
    """Runs with one layout and one mode. The repeats of a run follow it directly."""

    state: StackState

    def __init__(
        self, setup: Setup, plans: Sequence[Plan], layout: Layout, probe: MarginProbe | None = None
    ) -> None:
        self.setup, self.plans, self.layout, self.probe = setup, plans, layout, probe
        self.mode = plans[0].mode
        self.rounds = max(plan.rounds for plan in plans)
        self._rules = {rule: rule.build() for rule in {plan.rule for plan in plans}}
        self.names = tuple(sorted({name for plan in plans for name in plan.clients + plan.unseen}))
        number = {name: index for index, name in enumerate(self.names)}
        sizes = [len(plan.clients) + len(plan.unseen) for plan in plans]
        self._first_seat = np.cumsum([0, *sizes]).tolist()
        self._run = np.repeat(np.arange(len(plans)), sizes)
        self._client = np.array([number[n] for plan in plans for n in plan.clients + plan.unseen])
        self._rows = np.array([n for plan in plans for n in plan.rows + (0,) * len(plan.unseen)])
        by_size = np.array([plan.by_size for plan in plans])[self._run]
        self._weight = np.where(by_size, self._rows, self._rows > 0).astype(float)

    def begin(self, models: Array) -> None:
        """Start from first models, [runs, parameters]."""
        trained = models[:, self.layout.trained]
        runs = [
            RunState(self._rules[plan.rule].init(model.astype(np.float64)))
            for plan, model in zip(self.plans, trained, strict=True)
        ]
        self.state = StackState(np.array(models, np.float32), runs)

    def seats_of(self, run: int) -> slice:
        """Return a run's seats: its clients, then its unseen clients."""
        return slice(self._first_seat[run], self._first_seat[run + 1])

    def seats(self, round_: int) -> Seats:
        """Return all seats as they stand in a round. Those that take no part have seen nothing."""
        parts, part, seen = (np.full(len(self._run), fill) for fill in (1, -1, 0))
        for number, (plan, state) in enumerate(zip(self.plans, self.state.runs, strict=True)):
            if round_ <= plan.rounds + 1 and not state.failure:
                own = slice(first := self._first_seat[number], first + len(plan.clients))
                parts[own], part[own], seen[own] = plan.turn(round_)
        gone = self.dropped_seats()
        part[gone], seen[gone] = -1, 0
        return Seats(self._run, self._client, self._rows, self._weight, parts, part, seen)

    def dropped_seats(self) -> Array:
        """Mark the seats of the clients that the study goes on without."""
        return np.isin(self.names, self.state.dropped)[self._client]

    def scored(self, round_: int) -> Array:
        """Mark the runs whose model after this round is to be scored."""
        due = [round_ == plan.rounds or round_ in plan.evaluate_at for plan in self.plans]
        return np.array(due) & [not run.failure for run in self.state.runs]

    def record_scores(self, round_: int, seats: Seats, tally: Tally) -> list[dict[str, float]]:
        """Turn the scores of the models after `round_` into rows of the runs' histories."""
        rows = []
        for number in np.flatnonzero(self.scored(round_)).tolist():
            plan, run, own = self.plans[number], self.state.runs[number], self.seats_of(number)
            run.client_sums = {name: values[own].copy() for name, values in tally.by_seat.items()}
            run.lost = tuple(n for n in self.state.dropped if n in plan.clients + plan.unseen)
            weights, unseen = seats.weight[own], seats.rows[own] == 0
            row = metrics.summarise(run.client_sums, weights, unseen, by_size=plan.by_size)
            task, labels = plan.run.task, tally.by_run["labels", number]
            if not np.isfinite([value for name, value in row.items() if "_risk" in name]).all():
                run.failure = f"its risk after round {round_} is not finite"
                continue
            row["guess_risk"] = metrics.guess_risk(labels, regression=not task.classes)
            if not task.classes and round_ == plan.rounds:
                mean = labels[1] / labels[0] + task.label_scaling.mean[0]
                if row["empirical_risk"] > _EXPLODED * (row["guess_risk"] + mean**2) > 0:
                    run.failure = f"its training risk grew to {row['empirical_risk']:.2g}"
                    continue
            total = weights[seats.seen[own] > 0].sum()
            if (optima := tally.by_run.get(("optima", number))) is not None:
                row |= metrics.excess_risks(optima / total)
            if (margins := tally.by_run.get(("margins", number))) is not None and plan.probed:
                run.margins = margins / total
            rows.append({"round": round_, **row, "bytes_sent": run.bytes_sent})
            run.history += (rows[-1],)
        return rows

    def record_training(self, round_: int, seats: Seats, tally: Tally) -> None:
        """Move every run that trained to its next model."""
        twins = [n for n in tally.sums if self.plans[n].twin and round_ <= self.plans[n].rounds]
        before = [self._distance_to_twin(number) for number in twins]
        for number in tally.sums:
            run, own = self.state.runs[number], self.seats_of(number)
            active = own.start + np.flatnonzero(seats.part[own] >= 0)
            if run.failure or not len(active):
                continue
            sent = self.layout.size - (self.layout.frozen if self.setup.data.rules > 1 else 0)
            run.bytes_sent += 2 * len(active) * sent * BYTES_PER_PARAMETER
            if not (finite := tally.finite[active]).all():
                client = self.names[seats.client[active[finite.argmin()]]]
                run.failure = f"the model of client {client} is not finite in round {round_}"
            else:
                self._aggregate(number, round_, active, tally)
        for number, distance in zip(twins, before, strict=True):
            if distance > 0 and not any(
                run.failure for run in self.state.runs[number - 1 : number + 1]
            ):
                ratio = self._distance_to_twin(number) / distance
                self.state.runs[number].contractions += (ratio,)

    def _distance_to_twin(self, number: int) -> float:
        first, second = self.state.models[number - 1 : number + 1, self.layout.part("weights")]
        return float(np.linalg.norm(first.astype(np.float64) - second))

    def _aggregate(self, number: int, round_: int, active: Array, tally: Tally) -> None:
        plan, run, layout = self.plans[number], self.state.runs[number], self.layout
        trained, counters = layout.trained, layout.part("counters")
        total = self._weight[active].sum()
        weights, mean = self._weight[active] / total, tally.sums[number] / total
        if self.mode == "relay":
            intercept = mean[layout.part("intercept")]
            mean = tally.relayed[number].astype(np.float64)
            mean[layout.part("intercept")] = intercept
        start = self.state.models[number, trained].astype(np.float64)
        training = plan.run.training
        if training.update_noise:
            kl, log_ratio = tally.divergences[active].sum(axis=0)
            run.kl, run.log_ratio = run.kl + kl, run.log_ratio + log_ratio
            moved = mean[trained] - start
            update = moved - tally.noise[number][trained] / total
            variance = training.update_noise**2 * (weights @ weights)
            run.mean_log_ratio += (2 * moved - update) @ update / (2 * variance)

        models = None
        if self.mode == "each":
            models = np.array([tally.seat_models[seat][trained] for seat in active], np.float64)
        result = Round(round_, start, mean[trained], weights, models, mean[layout.part("buffers")])
        updated = self._rules[plan.rule].update(run.rule, result)
        if not (isinstance(updated, tuple) and len(updated) == 2):
            raise RunError(
                f"strategy={plan.rule.strategy!r}: `update` must return the model and the state."
            )
        model, run.rule = updated
        if np.shape(model) != start.shape:
            raise RunError(
                f"strategy={plan.rule.strategy!r} returned a model of shape {np.shape(model)}. "
                f"It must have the shape of round.model, {start.shape}."
            )
        mean[trained], mean[counters] = model, mean[counters].round()
        if (
            training.update_noise and training.radius
        ):  # the client's noise came after its projection
            classes = plan.run.task.classes
            count = classes if training.model == "svm" and classes > 2 else 1
            for machine in mean[layout.part("weights")].reshape(count, -1):
                machine /= max(1, float(np.linalg.norm(machine)) / training.radius)
        if not np.abs(mean).max() < np.finfo(np.float32).max:
            run.failure = f"the server's model is not finite in round {round_}"
            return
        self.state.models[number] = mean
        if round_ in plan.keep_at:
            run.kept += (mean.astype(np.float32),)
