"""A node's side of a round: cut shards, prepare, train, finish, release, sum, score.

A request holds many runs and clients, so each step works on a batch of jobs at a time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg.blas import daxpy

from clients import hooks, relay
from clients.batching import alike_jobs, pack
from clients.cell_counts import shard_to_sum
from clients.jobs import Visit, cut_shards, job_on, step_count
from clients.learners.base import Batch
from clients.privacy import private_jobs
from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.arrays import Array, add_to
from clients.protocol.messages import SILENT, RoundReply, RoundRequest
from clients.protocol.run import RowSet
from clients.release import Sender, release_update
from clients.scoring import score
from clients.workspace import Workspace

_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2
_MOST_BATCHES_FOR_BUFFERS = 100


def play_round(workspace: Workspace, request: RoundRequest) -> RoundReply:
    """Train every client that has a shard in this round, and score the round before's models."""
    reply, count = RoundReply.empty(request), len(request.assignments.run)
    starts = relay.first_models(request, reply)
    for assignments in alike_jobs(workspace, request):
        visits = cut_shards(workspace, request, assignments)
        run, places = request.runs[visits[0].run], [visit.assignment for visit in visits]
        receipts = reply.slot("receipt", (count, 2), 0)  # for the server to audit
        receipts[places] = [visit.shard.receipt for visit in visits]
        steps = reply.slot("steps", (count,), 0)
        steps[places] = [step_count(run.training, visit.shard) for visit in visits]
        learner, algorithm = workspace.learner(run), hooks.algorithm_of(run)
        for side_by_side in relay.in_order(request, visits):
            for batch_visits, batch in pack(workspace, request, side_by_side, starts):
                updates: list[Update] = []
                if algorithm is None:  # it has no hooks here, so no job is ever unpacked
                    models = learner.train_batch(batch)
                else:
                    models, updates, taken = _train_with_hooks(
                        workspace, request, algorithm, batch_visits, batch
                    )
                    # Under class weights the steps depend on the labels, which masks are to hide.
                    if not (request.masking and run.task.class_weights and algorithm.trains):
                        steps[[visit.assignment for visit in batch_visits]] = taken
                trained = learner.layout.trained
                _release(
                    request, reply, batch_visits, models[:, trained], starts[:, trained], updates
                )
                if algorithm and run.algorithm and algorithm.trains:
                    _mark_silent(request, reply, batch_visits, models[:, trained], updates)
                _add_up(request, reply, batch_visits, models, updates)
                relay.hand_on(request, reply, batch_visits, models, updates, learner.layout)
    score(workspace, request, reply)
    return reply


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
            job.shard = shard_to_sum(workspace, request, run, visit.rows[visit.shard.positions])
    return hooks.train_with_hooks(algorithm, learner, run.training, jobs, train)


def _mark_silent(
    request: RoundRequest,
    reply: RoundReply,
    visits: list[Visit],
    models: Array,
    updates: list[Update],
) -> None:
    """Give clients that send no model the global one, which the server takes out of the sum."""
    for visit, model, update in zip(visits, models, updates, strict=True):
        is_silent = update.model is None
        if is_silent:
            model[:] = request.models[visit.run, : len(model)]
        add_to(reply.evidence[visit.run], {SILENT: np.array(visit.weight if is_silent else 0)})
        if request.each_model:
            reply.slot(SILENT, (len(request.assignments.run),), False)[visit.assignment] = is_silent


def _release(
    request: RoundRequest,
    reply: RoundReply,
    visits: list[Visit],
    models: Array,
    starts: Array,
    updates: list[Update],
) -> None:
    """Pass each model through the steps of `release.py`, unless all would leave it as it is."""
    training = request.runs[visits[0].run].training
    scales = [update.scale for update in updates] or [1.0] * len(visits)
    if not (training.clip or training.update_noise or set(scales) != {1}):
        return
    for visit, model, scale in zip(visits, models, scales, strict=True):
        who = request.runs[visit.run], visit.run, visit.client, visit.weight
        release_update(model, starts[visit.run], Sender(*who, request.round, scale, reply))


def _add_up(
    request: RoundRequest,
    reply: RoundReply,
    visits: list[Visit],
    models: Array,
    updates: list[Update],
) -> None:
    """Add trained models [visits, parameters], and what else their clients send, to the sums."""
    count, assignments = len(request.assignments.run), [visit.assignment for visit in visits]
    if reply.models is None:
        reply.models = np.zeros(request.models.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        diverged = ~(np.vecdot(models, models) < _LARGEST_SQUARE)
    reply.slot("diverged", (count,), False)[assignments] = diverged
    models[diverged] = 0
    for visit, model in zip(visits, models, strict=True):
        daxpy(model, reply.models[visit.run], a=visit.weight)  # in place, and keeping the GIL
    for visit, update in zip(visits, updates, strict=False):
        sums = reply.sent[visit.run]
        for name, sent in update.send.items():
            if np.ndim(sent) and np.size(sent) and np.shape(sent) == np.shape(sums.get(name, 0)):
                sums[name] = np.ascontiguousarray(sums[name])
                daxpy(np.ravel(sent), sums[name].reshape(-1), a=visit.weight)
            else:
                add_to(sums, {name: sent}, visit.weight)
        if not request.masking:  # under which every number is sent in full
            reply.slot("bytes", (count,), 0)[visit.assignment] = update.size
        if update.state:
            reply.states = reply.states or [{} for _ in range(count)]
            reply.states[visit.assignment].update(update.state)
    if request.each_model:
        reply.slot("model", (count, models.shape[1]), np.float32(0))[assignments] = models


def estimate_buffers(workspace: Workspace, request: RoundRequest) -> RoundReply:
    """Return the weighted sums of the models, each with buffers from its client's trained rows."""
    given, reply = request.assignments, RoundReply.empty(request)
    reply.models = np.zeros(request.models.shape)
    for number, run in enumerate(request.runs):
        for at, sets in enumerate(workspace.row_sets(request, number), given.of_run(number).start):
            seen = sets[RowSet.TRAINED][: _MOST_BATCHES_FOR_BUFFERS * run.training.batch_size]
            workspace.site.check_shard(len(seen))
            model = workspace.learner(run).calibrate(job_on(workspace, request, at, seen))
            reply.models[number] += given.weight[at] * np.asarray(model, np.float64)
    return reply
