"""Timing a sample of a run's work, from which a study's duration is forecast."""

import time
from collections.abc import Callable

import numpy as np

from clients.learners.clipping import clipped_sum
from clients.learners.registry import encoder_of
from clients.protocol.arrays import Array
from clients.protocol.job import Job, Shard
from clients.protocol.messages import Speed
from clients.protocol.metric import statistic_of
from clients.protocol.run import Run
from clients.protocol.statistic import Sample
from clients.workspace import Workspace

_SAMPLED_ROWS = 256


def speed_of(workspace: Workspace, run: Run) -> Speed:
    """Time a few steps, and the encoding and the scoring of a few rows."""
    learner, dealt = workspace.learner(run), workspace.dealt(run)
    rows = dealt.rows
    model = learner.initial(np.random.default_rng(0)).astype(np.float32)
    sample = np.flatnonzero(rows.in_use)[:_SAMPLED_ROWS]
    encode, raw, y = encoder_of(learner, run.task), rows.x[sample], rows.y[sample]
    x, times_over = encode(raw), rows.usable / dealt.share / len(sample)
    scoring = times_over * _seconds(lambda: learner.score(model[None], x, y))
    statistics = [own for own in map(statistic_of, run.measurements) if own.needs_outputs]
    if statistics:
        # Most of their time is a fixed cost for each client's training rows and held-out rows.
        few_rows = Sample.made_up(workspace.setup.schema, run.task)
        calls = max(2 * run.deal.K, times_over / 4)
        scoring = 2 * scoring + calls * _seconds(lambda: [s.sums(few_rows) for s in statistics])
    encoding = times_over * _seconds(lambda: encode(raw))
    if run.training.solver == "exact":  # its sums take about as long as scoring the rows
        return Speed(rows.usable / dealt.share * run.training.epochs / scoring, encoding, scoring)
    if run.noise:
        x, y = x[: learner.gradient_rows], y[: learner.gradient_rows]
        seconds = _seconds(lambda: clipped_sum(learner.row_gradients(model, x, y, 0), 1.0))
        return Speed(len(y) / seconds, encoding, scoring)
    return Speed(_rows_per_second(workspace, run, model, x, y), encoding, scoring)


def _rows_per_second(workspace: Workspace, run: Run, model: Array, x: Array, y: Array) -> float:
    learner, size = workspace.learner(run), min(run.training.batch_size, 512)
    shard = Shard(np.zeros((size, *x.shape[1:]), x.dtype), np.zeros(size, y.dtype))
    is_slow = learner.device == "cpu" and not learner.scores_stacks
    clients, steps = (1, 2) if is_slow else (min(run.deal.K, 16), 25)
    jobs = [Job(model, shard, 0, size, [np.arange(size)] * steps, lr=run.training.lr)] * clients
    return clients * steps * size / _seconds(lambda: list(learner.train(jobs)))


def _seconds(work: Callable[[], object]) -> float:
    work()  # which warms the device up
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
