"""A node's side of a round: cut shards, prepare, train, finish, sum, score.

A request holds many runs and clients, so each step works on a batch of jobs at a time.
"""

import numpy as np

from clients import hooks
from clients.batching import alike_jobs, pack
from clients.jobs import cut_shards, in_order
from clients.learners.base import Batch, Learner
from clients.perturbation import perturb
from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.messages import RoundReply, RoundRequest
from clients.protocol.specs import Array, Layout
from clients.scoring import score
from clients.totals import Totals
from clients.workspace import Workspace


def play_round(workspace: Workspace, request: RoundRequest) -> RoundReply:
    """Train every client that has a shard in this round, and score the round before's models."""
    totals = Totals(request)
    for assignments in alike_jobs(workspace, request):
        visits = cut_shards(workspace, request, assignments)
        totals.add_receipts(visits)
        run = request.runs[visits[0].run]
        learner, algorithm = workspace.learner(run), hooks.algorithm_of(run)
        for side_by_side in in_order(request, visits):
            for batch_visits, batch in pack(workspace, request, side_by_side, totals.starts):
                updates: list[Update] = []
                if algorithm is None:  # it has no hooks here, so no job is ever unpacked
                    models = learner.train_batch(batch)
                else:
                    models, updates = _train_with_hooks(algorithm, learner, batch)
                perturb(totals, batch_visits, models, learner.layout)
                _scale(models, updates, batch, learner.layout)
                totals.add(batch_visits, models, updates, learner.layout)
    score(workspace, request, totals.reply)
    return totals.reply


def _train_with_hooks(
    algorithm: Algorithm, learner: Learner, batch: Batch
) -> tuple[Array, list[Update]]:
    """Return the clients' models, [jobs, parameters], and what else they send and remember."""
    jobs = batch.prepared = list(batch.jobs())
    for job in jobs:
        with hooks.honoured(job, learner):
            algorithm.prepare(job)

    if algorithm.trains:
        models = learner.train_batch(batch)
    else:
        models = np.array([job.model for job in jobs], np.float64)

    updates = []
    for job, model in zip(jobs, models, strict=True):
        trained = model[learner.layout.trained]
        update = hooks.checked(algorithm.finish(job, trained.copy()), job)
        trained[:] = update.model
        updates.append(update)
    return models, updates


def _scale(models: Array, updates: list[Update], batch: Batch, layout: Layout) -> None:
    """Multiply in place each job's step by its update's `scale`."""
    for model, update, job in zip(models, updates, batch.prepared or (), strict=False):
        if update.scale != 1:
            model[layout.trained] = job.start + update.scale * (model[layout.trained] - job.start)
