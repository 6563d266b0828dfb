"""Estimating a model's buffers anew on the rows that each client has trained on."""

import numpy as np

from clients.jobs import job_on
from clients.protocol.messages import RoundReply, RoundRequest
from clients.workspace import Workspace

_MOST_BATCHES = 100


def calibrate(workspace: Workspace, request: RoundRequest) -> RoundReply:
    """Return the weighted sums of the models, each with its client's own buffers."""
    given, reply = request.assignments, RoundReply.empty(request)
    reply.models = np.zeros(request.models.shape)
    for number, run in enumerate(request.runs):
        own = given.of_run(number)
        for at, rows in enumerate(workspace.rows_so_far(request, number), own.start):
            seen = rows.train[: _MOST_BATCHES * run.training.batch_size]
            workspace.site.check_shard(len(seen))
            model = workspace.learner(run).calibrate(job_on(workspace, request, at, seen))
            reply.models[number] += given.weight[at] * np.asarray(model, np.float64)
    return reply
