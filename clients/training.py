"""A node's side of a round: hand each learner one shard, and sum up what it returns."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.linalg.blas import daxpy

from clients.data import shards
from clients.host import Host
from clients.learners.base import Batch
from clients.protocol.errors import InputError
from clients.protocol.messages import Trained, Work, receipt
from clients.protocol.seeds import Purpose, batch_seed, stream
from clients.protocol.terms import SHARED_GRAM_ROWS, Array, Layout, read_only

_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2
_CALIBRATION_BATCHES = 100


@dataclass(slots=True)
class _Cut:
    """The positions, among a client's training rows, that a learner is handed."""

    positions: Array
    receipt: tuple[int, int]
    steps: list[Array] | None
    first_step: int


@dataclass(slots=True)
class _Turn:
    """One seat's work. `hand` has all the client's training rows, as rows of the node's table."""

    seat: int
    run: int
    client: str
    hand: Array
    cut: _Cut


def train(host: Host, work: Work) -> Trained:
    """Train every seat that has a part in this round."""
    round_ = _Round(host, work)
    seats = work.seats
    active = np.flatnonzero(seats.seen > 0 if work.calibrate else seats.part >= 0)
    # Runs that differ only in K or on the server meet here, and so share shards.
    groups: dict[object, list[int]] = defaultdict(list)
    numbers, starts = np.unique(seats.run[active], return_index=True)
    for number, own in zip(numbers, np.split(active, starts[1:]), strict=True):
        run = work.runs[number]
        groups[run.task, run.training, run.trial, host.dealt(run).rows.key] += own.tolist()
    for group in groups.values():
        round_.train_group(group)
    return round_.result()


class _Round:
    """The sums and receipts of one message."""

    def __init__(self, host: Host, work: Work) -> None:
        self.host, self.work = host, work
        seats = len(work.seats.run)
        self.starts = (work.models if work.carried is None else work.carried).copy()
        self.rates = np.array([(run.lr(work.round), run.lr_ratio) for run in work.runs])
        self.sums = np.zeros(work.models.shape)
        self.receipts = np.zeros((seats, 2), np.int64)
        self.cuts: dict[tuple[int, int, int], _Cut] = {}
        self.finite = np.ones(seats, bool)
        self.each = np.zeros((seats * (work.mode == "each"), work.models.shape[1]), np.float32)
        noisy = any(run.training.update_noise for run in work.runs)
        self.noise = np.zeros(work.models.shape) if noisy else None
        self.divergences = np.zeros((seats, 2)) if noisy else None

    def result(self) -> Trained:
        models = {"each": self.each, "relay": self.starts}.get(self.work.mode)
        return Trained(self.sums, self.receipts, self.finite, models, self.noise, self.divergences)

    def train_group(self, group: list[int]) -> None:
        """Train seats that have a learner, a table and a trial in common."""
        work = self.work
        turns = list(self._turns(np.array(group)))
        run = work.runs[turns[0].run]
        learner = self.host.learner(run)
        hands = {id(turn.hand): turn.hand for turn in turns if len(turn.hand) <= SHARED_GRAM_ROWS}
        large = [t.hand[t.cut.positions] for t in turns if len(t.hand) > SHARED_GRAM_ROWS]
        self.host.encoded(run).prepare(np.concatenate([*hands.values(), *large]))
        waves: dict[str, list[_Turn]] = defaultdict(list)
        for turn in self._pooled(turns) if work.mode == "pooled" else turns:
            waves[turn.client if work.mode == "relay" else ""].append(turn)
        for wave in waves.values():
            for own, batch in self._batches(wave):
                if work.calibrate:
                    models = np.array([learner.calibrate(job) for job in batch.jobs()], np.float64)
                else:
                    models = learner.train_batch(batch)
                self._record(own, models, learner.layout)

    def _turns(self, group: Array) -> Iterator[_Turn]:
        """Cut each seat's shard; in the order of the clients, and with equal shards together."""
        seats, work = self.work.seats, self.work
        group = group[np.lexsort((seats.parts[group], seats.rows[group], seats.client[group]))]
        hands = {n: self.host.dealt(work.runs[n]).hand for n in np.unique(seats.run[group])}
        columns = (seats.run, seats.client, seats.rows, seats.part, seats.parts, seats.seen)
        receipts = []
        for seat, (number, client, rows, part, parts, seen) in zip(
            group.tolist(), np.stack([c[group] for c in columns], axis=1).tolist(), strict=True
        ):
            run, name = work.runs[number], work.names[client]
            if work.calibrate:
                positions = np.arange(rows)[shards.seen_positions(run, name, rows, seen, parts)]
                cut = self._cut(positions[: _CALIBRATION_BATCHES * run.training.batch_size])
            elif run.training.steps:
                cut = self._cut(*shards.step_positions(run, name, rows, part, parts))
            else:
                cut = self._shard_cut(rows, part, parts)
            receipts.append(cut.receipt)
            yield _Turn(seat, number, name, hands[number](name, rows).train, cut)
        self.receipts[group] = receipts

    def _cut(self, positions: Array, steps: list[Array] | None = None, first_step: int = 0) -> _Cut:
        if len(positions) < (least := self.host.site.min_rows):
            raise InputError(
                f"A shard of {len(positions)} rows is below this site's min-rows={least}. "
                "Lower R, or raise n."
            )
        return _Cut(positions, receipt(positions), steps, first_step)

    def _shard_cut(self, rows: int, part: int, parts: int) -> _Cut:
        if (key := (rows, part, parts)) not in self.cuts:
            self.cuts[key] = self._cut(shards.shard_positions(*key))
        return self.cuts[key]

    def _pooled(self, turns: list[_Turn]) -> Iterator[_Turn]:
        """Join each run's clients into one, whose shard is all their shards."""
        by_run: dict[int, list[_Turn]] = defaultdict(list)
        for turn in turns:
            by_run[turn.run].append(turn)
        for number, own in by_run.items():
            offsets = np.cumsum([0, *(len(turn.hand) for turn in own[:-1])])
            positions = [turn.cut.positions + at for turn, at in zip(own, offsets, strict=True)]
            hand = np.concatenate([turn.hand for turn in own])
            yield _Turn(own[0].seat, number, "", hand, self._cut(np.concatenate(positions)))

    def _batches(self, turns: list[_Turn]) -> Iterator[tuple[list[_Turn], Batch]]:
        """Pack turns into batches. Those with the same shard share it."""
        run = self.work.runs[turns[0].run]
        learner, inputs = self.host.learner(run), self.host.encoded(run)
        labels = self.host.dealt(run).rows.y
        # Under `steps`, randomness follows the step's number and not the round's.
        round_ = 0 if run.training.steps else self.work.round
        # Then one Gram matrix of a client's rows costs less than one for each shard.
        cut_many_ways = run.training.steps or np.ptp(self.work.seats.parts[[t.seat for t in turns]])

        def pack(sharers: list[list[_Turn]]) -> tuple[list[_Turn], Batch]:
            firsts = [alike[0] for alike in sharers]
            index = np.concatenate([turn.hand[turn.cut.positions] for turn in firsts])
            edges = np.cumsum([0, *(len(turn.cut.positions) for turn in firsts)])
            grams = None
            if learner.wants_gram and len(firsts[0].hand) <= SHARED_GRAM_ROWS:
                grams = [
                    inputs.gram_block(turn.hand, turn.cut.positions)
                    if cut_many_ways
                    else inputs.gram(turn.hand[turn.cut.positions])
                    for turn in firsts
                ]
            details = [
                (batch_seed(run, t.client, round_), len(t.hand), t.cut.steps, t.cut.first_step)
                for t in firsts
            ]
            pairs = np.array([(turn.run, at) for at, alike in enumerate(sharers) for turn in alike])
            batch = Batch(
                read_only(self.starts),
                *inputs.locate(index),
                labels[index],
                edges,
                grams,
                details,
                pairs,
                self.rates,
            )
            return [turn for alike in sharers for turn in alike], batch

        # Small and large clients never share a batch: a job's arithmetic must not depend on it.
        for _, kind in groupby(turns, lambda turn: len(turn.hand) <= SHARED_GRAM_ROWS):
            sharers: list[list[_Turn]] = []
            size = 0
            for _, alike in groupby(kind, lambda t: (t.client, id(t.cut), t.hand.tobytes())):
                sharers.append(list(alike))
                size += len(sharers[-1][0].cut.positions) * inputs.row_bytes
                size += len(sharers[-1]) * 8 * learner.layout.size
                if size >= learner.batch_bytes:
                    yield pack(sharers)
                    sharers, size = [], 0
            if sharers:
                yield pack(sharers)

    def _record(self, turns: list[_Turn], models: Array, layout: Layout) -> None:
        """Add trained models, [turns, parameters], to the reply."""
        work = self.work
        seats, runs = np.array([(turn.seat, turn.run) for turn in turns]).T
        with np.errstate(over="ignore", invalid="ignore"):
            finite = self.finite[seats] = np.vecdot(models, models) < _LARGEST_SQUARE
        models[~finite] = 0
        weights = work.seats.weight[seats]
        if work.mode == "pooled":
            weights = np.bincount(work.seats.run, work.seats.weight)[runs]
        training = work.runs[runs[0]].training
        if (training.clip or training.update_noise) and not work.calibrate:
            for at in np.flatnonzero(finite):
                self._perturb(turns[at], models[at, layout.trained], weights[at])
        for number, model, weight in zip(runs.tolist(), models, weights.tolist(), strict=True):
            daxpy(model, self.sums[number], a=weight)  # in place, without handing over the GIL
        if work.mode == "each":
            self.each[seats] = models
        elif work.mode == "relay":
            intercept = layout.part("intercept")
            self.starts[runs] = models
            self.starts[runs, intercept] = work.models[runs, intercept]

    def _perturb(self, turn: _Turn, trained: Array, weight: float) -> None:
        """Clip an update in place, and add the Gaussian noise that the PAC-Bayes bounds rest on."""
        run = self.work.runs[turn.run]
        start = self.starts[turn.run, : len(trained)]
        update, clip, scale = trained - start, run.training.clip, run.training.update_noise
        if clip and (norm := np.linalg.norm(update)) > clip:
            update *= clip / norm
        if scale and self.noise is not None and self.divergences is not None:
            key = (run.trial, run.repeat, turn.client, self.work.round)
            xi = stream(run.training.seed, Purpose.UPDATE_NOISE, *key).standard_normal(len(update))
            kl = update @ update / (2 * scale**2)
            self.divergences[turn.seat] = kl, kl + update @ xi / scale
            self.noise[turn.run, : len(trained)] += weight * scale * xi
            update += scale * xi
        trained[:] = start + update
