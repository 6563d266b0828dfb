"""A node's side of a round: cut shards, prepare, train, finish, release, sum, measure.

A request holds many runs and clients, so each step works on a batch of jobs at a time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from clients import hooks, relay
from clients.batching import alike_jobs, pack
from clients.jobs import shard_to_sum, step_count
from clients.learners.base import Batch
from clients.measuring.loop import measure
from clients.privacy import private_jobs
from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.arrays import Array
from clients.protocol.fault import Fault
from clients.protocol.job import Job
from clients.protocol.messages import Reply, RoundRequest
from clients.protocol.plugins import build
from clients.release import Sender, release_update, steps_in_force
from clients.replying import add_models, add_sent, add_sums, enter_jobs, have_diverged, mark_silent
from clients.visits import Visit, Visits, cut_shards
from clients.workspace import Workspace


def play_round(workspace: Workspace, request: RoundRequest) -> Reply:
    """Train every client that has a shard in this round, and measure the round before's models."""
    reply, starts = Reply.empty(request), relay.first_models(request)
    for assignments in alike_jobs(workspace, request):
        visits = cut_shards(workspace, request, assignments)
        run = request.runs[visits.run[0]]
        receipts = np.array([cut.receipt for cut in visits.cuts])  # for the server to audit
        steps = np.array([step_count(run.training, cut) for cut in visits.cuts])
        enter_jobs(request, reply, visits, receipt=receipts[visits.cut], steps=steps[visits.cut])
        enter_jobs(request, reply, visits, diverged=np.zeros(len(visits), bool))
        learner = workspace.learner(run)
        algorithm = hooks.algorithm_of(run, has_groups=visits.cuts[0].groups is not None)
        needs_models = (
            algorithm
            or steps_in_force(run.training)
            or request.each_model
            or request.order == "in turn"
        )
        for side_by_side in relay.in_order(request, visits):
            for batch_visits, batch in pack(workspace, request, side_by_side, starts):
                if algorithm and not (algorithm.sends_model or algorithm.trains or run.noise):
                    _sum_rows(workspace, request, reply, algorithm, batch_visits, batch)
                    continue
                sums = None if needs_models else learner.sum_trained(batch, batch_visits.weight)
                if sums is None or have_diverged(sums).any():  # the server is told who diverged
                    _train_each(workspace, request, reply, algorithm, batch_visits, batch, starts)
                else:
                    add_sums(reply, batch.runs, sums)
    measure(workspace, request, reply)
    return reply


def _sum_rows(
    workspace: Workspace,
    request: RoundRequest,
    reply: Reply,
    algorithm: Algorithm,
    visits: Visits,
    batch: Batch,
) -> None:
    """Let an algorithm that sends no model read a batch's rows, which a private run must not."""
    run, jobs = request.runs[visits.run[0]], list(batch.make_jobs(batch.shards()))
    faults = _ready_for_hooks(workspace, request, algorithm, list(visits), jobs)
    updates = hooks.sum_with_hooks(algorithm, workspace.learner(run), run.training, jobs, faults)
    enter_jobs(request, reply, visits, steps=np.zeros(len(jobs), int))
    add_sent(request, reply, visits, updates, algorithm)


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
            enter_jobs(request, reply, visits, steps=taken)
    trained = learner.layout.trained
    _release(request, reply, visits, models[:, trained], starts[:, trained], updates)
    if algorithm and run.algorithm and algorithm.trains:
        mark_silent(request, reply, visits, models[:, trained], updates)
    add_models(request, reply, visits, models)
    if algorithm:
        add_sent(request, reply, visits, updates, algorithm)
    if request.order == "in turn":
        relay.hand_on(request, reply, starts, visits, models, updates, learner.layout)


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
    faults = _ready_for_hooks(workspace, request, algorithm, visits, jobs)
    return hooks.train_with_hooks(algorithm, learner, run.training, jobs, faults, train)


def _ready_for_hooks(
    workspace: Workspace,
    request: RoundRequest,
    algorithm: Algorithm,
    visits: list[Visit],
    jobs: list[Job],
) -> list[Fault | None]:
    """Apply the cell rule to rows that a hook is to sum, and return each job's fault or None."""
    run = request.runs[visits[0].run]
    if workspace.min_count > 1 and not (algorithm.trains or run.noise):
        for visit, job in zip(visits, jobs, strict=True):
            job.shard = shard_to_sum(workspace, request, run, visit.shard_rows)
    fault = build(run.fault, Fault) if run.fault else None
    faulty = {at: set(request.runs[at].faulty) for at in {visit.run for visit in visits}}
    return [fault if visit.client.name in faulty[visit.run] else None for visit in visits]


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
