"""Weighted sums over a run's clients that the results need beside the losses."""

from functools import lru_cache

import numpy as np
from scipy import special

from clients.data.split.row_sets import shard_start
from clients.data.split.synthetic import COMMON
from clients.learners.registry import encoder_of
from clients.protocol.arrays import Array, Arrays
from clients.protocol.messages import Assignments, RoundRequest
from clients.protocol.run import MarginProbe, Run
from clients.sample import Scored
from clients.workspace import Workspace

_MARGIN_BINS = 2048


def label_sums(run: Run, given: Assignments, scored: Scored) -> Array:
    """Sum what a constant guess needs of the held-out labels, with the weights of the risk."""
    weights = scored.row_weights(scored.weights * _is_counted(run, given))
    centre = 0 if run.task.classes else run.task.label_scaling.mean[0]  # or digits would be lost
    sums = run.task.target.label_sums(scored.labels - centre, weights, run.task.classes)
    return _unless_small(sums, scored)


def unseen_labels(run: Run, given: Assignments, scored: Scored) -> Array:
    """Sum each class's share over the unseen clients, who count the same in a bound for them."""
    sums = np.bincount(scored.labels, scored.row_weights(given.is_unseen), run.task.classes)
    return _unless_small(sums, scored)


def _unless_small(sums: Array, scored: Scored) -> Array:
    return np.full(len(sums), np.nan) if scored.has_small_class and sums.any() else sums


def errors_by_class(run: Run, given: Assignments, scored: Scored) -> Array:
    """Return [2, classes]: the weight of each class's rows in the risk, and that of its errors."""
    weights = scored.row_weights(_population_weights(run, given))
    both = weights, weights * scored.losses["risk"]
    return np.array([np.bincount(scored.labels, own, run.task.classes) for own in both])


def _is_counted(run: Run, given: Assignments) -> Array:
    return np.asarray((given.seen > 0) | run.counts_undrawn)


def _population_weights(run: Run, given: Assignments) -> Array:
    return np.asarray(given.weight * _is_counted(run, given))


def optima(workspace: Workspace, request: RoundRequest, number: int, given: Assignments) -> Arrays:
    """Where the truth is known, weigh the best model of these clients and of all clients.

    A third row has the slopes and the intercept of the run's own model, found from what it
    predicts. They are NaN if it is not linear, since the exact excess risk then has no formula.
    """
    run = request.runs[number]
    if not (truth := workspace.dealt(run).optima):
        return {}
    weights = _population_weights(run, given)
    own = np.array([truth[request.names[client]] for client in given.client])
    best = np.pad([weights @ own, weights.sum() * truth[COMMON]], ((0, 0), (0, 1)))
    learner, points = workspace.learner(run), _test_points(run.task.inputs)
    x = encoder_of(learner, run.task)(points)
    outputs = learner.predict(request.models[number][None], x)[0, :, 0].astype(np.float64)
    line = np.append(outputs[1 : run.task.inputs + 1] - outputs[0], outputs[0])
    if np.abs(points @ line[:-1] + line[-1] - outputs).max() > 1e-4 * np.abs(outputs).max():
        line[:] = np.nan
    return {"optima": np.vstack([best, weights.sum() * line])}


@lru_cache(maxsize=4)
def _test_points(inputs: int) -> Array:
    """Return the origin, the unit vectors, and points far enough out to show any bend."""
    scattered = 3 * np.random.default_rng(0).standard_normal((16, inputs))
    return np.vstack([np.zeros(inputs), np.eye(inputs), scattered], dtype=np.float32)


def margin_sums(probe: MarginProbe, given: Assignments, sizes: Array, margins: Array) -> Array:
    """Return the weighted sum of the clients' mean Φ(shift - scale * margin), [cuts, ...].

    `margins` starts with the clients' training rows, of which there are `sizes`.
    """
    # Rounding a margin down can only raise the bound. The 0.02 allows for float32 sums.
    bins = np.floor((margins[: sizes.sum()] + 1) * (_MARGIN_BINS / 2) - 0.02).astype(np.int64)
    bins = bins.clip(0, _MARGIN_BINS)
    position = np.arange(len(bins)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    counts = []
    for cut in probe.cuts:
        starts = shard_start(sizes, (cut * given.shards).astype(np.int64), given.shards)
        weights = np.repeat(given.weight / np.maximum(sizes - starts, 1), sizes)
        late = position >= np.repeat(starts, sizes)
        counts.append(np.bincount(bins, weights * late, _MARGIN_BINS + 1))
    sums: Array = np.array(counts) @ _tail_table(probe)
    return sums.reshape(len(probe.cuts), len(probe.scales), len(probe.shifts))


@lru_cache(maxsize=2)
def _tail_table(probe: MarginProbe) -> Array:
    """Return Φ(shift - scale * margin) at the lower edge of each bin, [bins, scales * shifts]."""
    edges = np.linspace(-1, 1, _MARGIN_BINS + 1)
    z = np.multiply.outer(edges, probe.scales)[..., None] - np.array(probe.shifts)
    return special.ndtr(-z).reshape(len(edges), -1)
