"""A node's side of a round: cut shards, prepare, train, finish, release, sum, measure.

A request holds many runs and clients, so each step works on a batch of jobs at a time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import daxpy

from clients import hooks, relay
from clients.batching import alike_jobs, pack
from clients.jobs import shard_to_sum, step_count
from clients.learners.base import Batch
from clients.measuring.loop import measure
from clients.privacy import private_jobs
from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.arrays import Array, add_to
from clients.protocol.fault import Fault
from clients.protocol.messages import JOB, MODEL, SENT, Reply, RoundRequest, with_entries
from clients.protocol.plugins import build
from clients.release import Sender, release_update, steps_in_force
from clients.visits import Visit, Visits, cut_shards
from clients.workspace import Workspace

_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2


def play_round(workspace: Workspace, request: RoundRequest) -> Reply:
    """Train every client that has a shard in this round, and measure the round before's models."""
    reply, starts = Reply.empty(request), relay.first_models(request)
    for assignments in alike_jobs(workspace, request):
        visits = cut_shards(workspace, request, assignments)
        run = request.runs[visits.run[0]]
        receipts = np.array([cut.receipt for cut in visits.cuts])  # for the server to audit
        steps = np.array([step_count(run.training, cut) for cut in visits.cuts])
        _enter(request, reply, visits, receipt=receipts[visits.cut], steps=steps[visits.cut])
        _enter(request, reply, visits, diverged=np.zeros(len(visits), bool))
        learner, algorithm = workspace.learner(run), hooks.algorithm_of(run)
        needs_models = (
            algorithm
            or steps_in_force(run.training)
            or request.each_model
            or request.order == "in turn"
        )
        for side_by_side in relay.in_order(request, visits):
            for batch_visits, batch in pack(workspace, request, side_by_side, starts):
                sums = None if needs_models else learner.sum_trained(batch, batch_visits.weight)
                if sums is None or _have_diverged(sums).any():  # the server is told who diverged
                    _train_each(workspace, request, reply, algorithm, batch_visits, batch, starts)
                else:
                    _add_sums(reply, batch.runs, sums)
    measure(workspace, request, reply)
    return reply


def _train_each(
    workspace: Workspace,
    request: RoundRequest,
    reply: Reply,
    algorithm: Algorithm | None,
    visits: Visits,
    batch: Batch,
    starts: Array,
) -> None:
    """Train a batch into a model for each job, and pass those through all that is in force."""
    run = request.runs[visits.run[0]]
    learner = workspace.learner(run)
    updates: list[Update] = []
    if algorithm is None:  # it has no hooks here, so no job is ever unpacked
        models = learner.train_batch(batch)
    else:
        models, updates, taken = _train_with_hooks(
            workspace, request, algorithm, list(visits), batch
        )
        # Under class weights the steps depend on the labels, which masks are to hide.
        if not (request.masking and run.task.class_weights and algorithm.trains):
            _enter(request, reply, visits, steps=taken)
    trained = learner.layout.trained
    _release(request, reply, visits, models[:, trained], starts[:, trained], updates)
    if algorithm and run.algorithm and algorithm.trains:
        _mark_silent(request, reply, visits, models[:, trained], updates)
    _add_up(request, reply, visits, models, updates)
    if algorithm:
        _keep_apart(request, reply, visits, updates, algorithm)
    if request.order == "in turn":
        relay.hand_on(request, reply, starts, visits, models, updates, learner.layout)


def _enter(request: RoundRequest, reply: Reply, visits: Visits, **values: ArrayLike) -> None:
    """Enter what the server gets of each of these jobs."""
    arrays = {name: np.asarray(own) for name, own in values.items()}
    reply.enter(JOB, arrays, visits.assignment, len(request.assignments.run))


def _mark_silent(
    request: RoundRequest, reply: Reply, visits: Visits, models: Array, updates: list[Update]
) -> None:
    """Give clients that send no model the global one, which the server takes out of the sum."""
    are_silent = [update.model is None for update in updates]
    for visit, model, is_silent in zip(visits, models, are_silent, strict=True):
        if is_silent:
            model[:] = request.models[visit.run, : len(model)]
        sums = reply.sums[visit.run].setdefault(MODEL, {})
        add_to(sums, {"silent": np.array(is_silent)}, visit.weight)
    if request.each_model:
        _enter(request, reply, visits, silent=are_silent)


def _train_with_hooks(
    workspace: Workspace,
    request: RoundRequest,
    algorithm: Algorithm,
    visits: list[Visit],
    batch: Batch,
) -> tuple[Array, list[Update], list[int]]:
    run = request.runs[visits[0].run]
    learner, jobs = workspace.learner(run), list(batch.jobs())
    batch.prepared = jobs
    train: Callable[[], Array] = partial(learner.train_batch, batch)
    if run.noise:
        train = private_jobs.hide_rows(workspace, request, visits, jobs)
    elif workspace.min_count > 1 and not algorithm.trains:
        for visit, job in zip(visits, jobs, strict=True):
            job.shard = shard_to_sum(workspace, request, run, visit.shard_rows)
    fault = build(run.fault, Fault) if run.fault else None
    faulty = {at: set(request.runs[at].faulty) for at in {visit.run for visit in visits}}
    faults = [fault if visit.client.name in faulty[visit.run] else None for visit in visits]
    return hooks.train_with_hooks(algorithm, learner, run.training, jobs, faults, train)


def _release(
    request: RoundRequest,
    reply: Reply,
    visits: Visits,
    models: Array,
    starts: Array,
    updates: list[Update],
) -> None:
    """Pass each model through the steps of `release.py`, unless all would leave it as it is."""
    training = request.runs[visits.run[0]].training
    scales = [update.scale for update in updates] or [1.0] * len(visits)
    if not (steps_in_force(training) or set(scales) != {1}):
        return
    for visit, model, scale in zip(visits, models, scales, strict=True):
        run, sums = request.runs[visit.run], reply.sums[visit.run]
        sender = Sender(run, visit.client.name, visit.weight, request.round, sums)
        release_update(model, starts[visit.run], scale, sender)


def _have_diverged(models: Array) -> Array:
    """Mark the models, or the sums of models, that are not finite in single precision."""
    with np.errstate(over="ignore", invalid="ignore"):
        return ~(np.vecdot(models, models) < _LARGEST_SQUARE)


def _add_sums(reply: Reply, runs: Array, sums: Array) -> None:
    for run, own in zip(runs.tolist(), sums, strict=True):
        total = reply.sums[run].setdefault(MODEL, {})
        total["sum"] = total["sum"] + own if "sum" in total else own


def _add_up(
    request: RoundRequest, reply: Reply, visits: Visits, models: Array, updates: list[Update]
) -> None:
    """Add trained models [visits, parameters], and what else their clients send, to the sums."""
    diverged = _have_diverged(models)
    _enter(request, reply, visits, diverged=diverged)
    models[diverged] = 0
    totals = {at: reply.sums[at].setdefault(MODEL, {}) for at in set(visits.run.tolist())}
    for total in totals.values():
        if "sum" not in total:
            total["sum"] = np.zeros(models.shape[1])
    for run, weight, model in zip(visits.run.tolist(), visits.weight.tolist(), models, strict=True):
        daxpy(model, totals[run]["sum"], a=weight)  # in place, and keeping the GIL
    for update, visit in zip(updates, visits, strict=False):
        sums = reply.sums[visit.run].setdefault(SENT, {})
        for name, sent in update.send.items():
            if np.ndim(sent) and np.size(sent) and np.shape(sent) == np.shape(sums.get(name, 0)):
                sums[name] = np.ascontiguousarray(sums[name])
                daxpy(np.ravel(sent), sums[name].reshape(-1), a=visit.weight)
            else:
                add_to(sums, {name: sent}, visit.weight)
    if updates:
        _enter(request, reply, visits, bytes=np.array([update.size for update in updates], int))
    if request.each_model:
        each = ({MODEL: model} for model in models.astype(np.float32))
        entries = zip(visits.assignment.tolist(), each, strict=True)
        reply.models = with_entries(reply.models, entries, len(request.assignments.run))


def _keep_apart(
    request: RoundRequest,
    reply: Reply,
    visits: Visits,
    updates: list[Update],
    algorithm: Algorithm,
) -> None:
    """Enter each client's next state, and what it sends if the algorithm needs that by client."""
    places, count = visits.assignment.tolist(), len(request.assignments.run)
    states = zip(places, (update.state for update in updates), strict=True)
    reply.states = with_entries(reply.states, states, count)
    if algorithm.needs_sent:
        sent = ({name: np.array(own) for name, own in update.send.items()} for update in updates)
        reply.sent = with_entries(reply.sent, zip(places, sent, strict=True), count)
