"""A node's side of an evaluation: score rows, and let only sums leave."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from clients.data.shards import seen_positions, shard_start
from clients.data.synthetic import COMMON
from clients.host import Host
from clients.learners.base import NORMALISED_MARGIN
from clients.learners.registry import encoder_of
from clients.protocol.messages import MarginProbe, Scores, Work
from clients.protocol.terms import Array

_MOST_SCORES = 1 << 22
_MARGIN_BINS = 2048
_FETCH_COST = 40
"""Fetching a row costs about as much as scoring it with this many linear models."""


@dataclass(frozen=True)
class _Wanted:
    """The rows that one run is scored on: each seat's training rows, then each one's held-out."""

    run: int
    seats: range
    index: Array
    sizes: Array


def score(host: Host, work: Work) -> Scores:
    """Sum the losses of the runs marked `scored` over each client's seen and held-out rows."""
    scores = Scores()
    groups: dict[object, list[int]] = defaultdict(list)
    for number in np.flatnonzero(work.scored).tolist():
        run = work.runs[number]
        groups[run.task, run.training, host.dealt(run).rows.key].append(number)
    for numbers in groups.values():
        run = work.runs[numbers[0]]
        table_rows = host.dealt(run).rows.usable
        most = max(1, _MOST_SCORES // table_rows) if host.learner(run).scores_stacks else 1
        for first in range(0, len(numbers), most):
            wanted = [_wanted(host, work, number) for number in numbers[first : first + most]]
            apart = (_FETCH_COST + 1) * sum(len(w.index) for w in wanted)
            together = (_FETCH_COST + len(wanted)) * table_rows
            for batch in [wanted] if together < apart else [[w] for w in wanted]:
                _score_together(host, work, batch, scores)
    return scores


def _wanted(host: Host, work: Work, number: int) -> _Wanted:
    run, seats, own = work.runs[number], work.seats, work.seats.of_run(number)
    hand = host.dealt(run).hand
    train, held = [], []
    columns = (seats.client, seats.rows, seats.seen, seats.parts)
    for client, rows, seen, parts in zip(*(c[own].tolist() for c in columns), strict=True):
        name = work.names[client]
        dealt = hand(name, rows)
        train.append(dealt.train[seen_positions(run, name, rows, seen, parts)])
        held.append(dealt.held)
    sizes = np.array([len(part) for part in train + held])
    return _Wanted(number, own, np.concatenate(train + held), sizes)


def _score_together(host: Host, work: Work, batch: list[_Wanted], scores: Scores) -> None:
    run = work.runs[batch[0].run]
    learner, inputs, labels = host.learner(run), host.encoded(run), host.dealt(run).rows.y
    needed = np.zeros(len(labels), bool)
    for wanted in batch:
        needed[wanted.index] = True
    union, place = np.flatnonzero(needed), np.cumsum(needed) - 1
    inputs.prepare(union)
    models = work.models[[wanted.run for wanted in batch]]
    blocks = np.split(union, range(inputs.block_rows, len(union), inputs.block_rows))
    parts = [learner.score(models, inputs.take(block), labels[block]) for block in blocks]
    losses = {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}
    margins = losses.pop(NORMALISED_MARGIN, None)

    for row, wanted in enumerate(batch):
        at = place[wanted.index]
        values = {name: loss[row, at] for name, loss in losses.items()}
        if run.task.classes == 2:
            values["positives"] = labels[wanted.index] == 1
            values["missed_positives"] = values["positives"] * values["risk"]
        sums = {name: _segment_sums(value, wanted.sizes) for name, value in values.items()}
        for name, total in {"rows": wanted.sizes, **sums}.items():
            for split, half in zip(("train", "held"), total.reshape(2, -1), strict=True):
                _slot(scores.by_seat, f"{split}/{name}", len(work.seats.run))[wanted.seats] = half
        totals = _optima(host, work, wanted) | _label_sums(work, wanted, labels[wanted.index])
        if margins is not None and work.probe and work.probed[wanted.run]:
            totals["margins"] = _probe(work, work.probe, wanted, margins[row, at])
        for name, total in totals.items():
            _slot(scores.by_run, name, len(work.runs), *total.shape)[wanted.run] = total


def _slot(arrays: dict[str, Array], name: str, *shape: int) -> Array:
    if name not in arrays:
        arrays[name] = np.zeros(shape)
    return arrays[name]


def _segment_sums(values: Array, sizes: Array) -> Array:
    sums = np.zeros(len(sizes))
    filled = sizes > 0
    sums[filled] = np.add.reduceat(values, (np.cumsum(sizes) - sizes)[filled], dtype=np.float64)
    return sums


def _label_sums(work: Work, wanted: _Wanted, y: Array) -> dict[str, Array]:
    """Sum what a constant guess needs of the held-out labels, with the weights of the risk.

    That is each class's share, or for a regression the moments 0, 1 and 2 around a common centre.
    """
    task, train, held = work.runs[wanted.run].task, *wanted.sizes.reshape(2, -1)
    shares = work.seats.weight[wanted.seats] * (train > 0) / np.maximum(held, 1)
    weights, y = np.repeat(shares, held), y[train.sum() :]
    if task.classes:
        return {"labels": np.bincount(y, weights, task.classes)}
    return {"labels": weights @ np.vander(y - task.label_scaling.mean[0], 3, increasing=True)}


def _optima(host: Host, work: Work, wanted: _Wanted) -> dict[str, Array]:
    """Where the truth is known, weigh the best model of these clients and of all clients.

    A third row has the slopes and the intercept of the run's own model, found from what it
    predicts. They are NaN if it is not linear, since the exact excess risk then has no formula.
    """
    run = work.runs[wanted.run]
    optima = host.dealt(run).optima
    if not optima:
        return {}
    weights = work.seats.weight[wanted.seats] * (work.seats.seen[wanted.seats] > 0)
    own = np.array([optima[work.names[client]] for client in work.seats.client[wanted.seats]])
    best = np.pad([weights @ own, weights.sum() * optima[COMMON]], ((0, 0), (0, 1)))
    learner, points = host.learner(run), _test_points(run.task.inputs)
    x = encoder_of(learner, run.task)(points)
    outputs = learner.predict(work.models[wanted.run][None], x)[0, :, 0].astype(np.float64)
    slopes, intercept = outputs[1 : run.task.inputs + 1] - outputs[0], outputs[0]
    misfit = np.abs(points @ slopes + intercept - outputs).max()
    line = (
        np.append(slopes, intercept) if misfit <= 1e-4 * np.abs(outputs).max() else np.nan * best[0]
    )
    return {"optima": np.vstack([best, weights.sum() * line])}


@lru_cache(maxsize=4)
def _test_points(inputs: int) -> Array:
    """Return the origin, the unit vectors, and points far enough out to show any bend."""
    scattered = 3 * np.random.default_rng(0).standard_normal((16, inputs))
    return np.vstack([np.zeros(inputs), np.eye(inputs), scattered], dtype=np.float32)


def _probe(work: Work, probe: MarginProbe, wanted: _Wanted, margins: Array) -> Array:
    """Return the weighted sum of the clients' mean Φ(shift - scale * margin), [cuts, ...]."""
    seats = work.seats
    sizes = wanted.sizes[: len(wanted.seats)]
    # Rounding a margin down can only raise the bound. The 0.02 allows for float32 sums.
    bins = np.floor((margins[: sizes.sum()] + 1) * (_MARGIN_BINS / 2) - 0.02).astype(np.int64)
    bins = bins.clip(0, _MARGIN_BINS)
    position = np.arange(len(bins)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    counts = []
    for cut in probe.cuts:
        parts = seats.parts[wanted.seats]
        starts = shard_start(sizes, (cut * parts).astype(np.int64), parts)
        weights = np.repeat(seats.weight[wanted.seats] / np.maximum(sizes - starts, 1), sizes)
        late = position >= np.repeat(starts, sizes)
        counts.append(np.bincount(bins, weights * late, _MARGIN_BINS + 1))
    sums: Array = np.array(counts) @ _tail_table(probe)
    return sums.reshape(len(probe.cuts), len(probe.scales), len(probe.shifts))


@lru_cache(maxsize=2)
def _tail_table(probe: MarginProbe) -> Array:
    """Return Φ(shift - scale * margin) at the lower edge of each bin, [bins, scales * shifts]."""
    edges = np.linspace(-1, 1, _MARGIN_BINS + 1)
    z = np.multiply.outer(edges, probe.scales)[..., None] - np.array(probe.shifts)
    tails = [math.erfc(value) / 2 for value in (z.ravel() / math.sqrt(2)).tolist()]
    return np.array(tails).reshape(len(edges), -1)
