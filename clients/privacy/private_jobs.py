"""The jobs of private runs: their rows are hidden, their noise is keyed, and they are paid for."""

import hmac
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import NoReturn

import numpy as np

from clients.privacy import budget, private_sgd
from clients.privacy.private_sgd import PrivateShard
from clients.protocol import __version__
from clients.protocol.arrays import Array
from clients.protocol.codec import digest_of
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest
from clients.visits import Visit
from clients.workspace import Workspace


class _Hidden(Shard):
    """What an algorithm's hooks get in place of the rows."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise InputError(
            "The strategy reads job.shard, calls job.loss or job.predict, or changes the steps, "
            "which would take rows past the noise. Leave out epsilon, or choose another strategy."
        )


def hide_rows(
    workspace: Workspace, request: RoundRequest, visits: list[Visit], jobs: list[Job]
) -> Callable[[], Array]:
    """Take the rows out of these jobs. Return what trains them, once the hooks have seen them."""
    shards = []
    for visit, job in zip(visits, jobs, strict=True):
        run = request.runs[visit.run]
        assert run.noise
        budget.check_private(workspace, run, request)
        sizes = np.ones(len(job.shard.y), int) if visit.cut.groups is None else visit.cut.groups
        shard = PrivateShard(job.shard, sizes, run.noise, b"")
        shards.append(shard)
        job.shard, job.step_count = _Hidden(), shard.step_count(run.training)

    def train() -> Array:
        secret = workspace.site.records.noise_secret()
        models = []
        for visit, job, shard in zip(visits, jobs, shards, strict=True):
            if job.sharpness or job.steps is not None or not isinstance(job.shard, _Hidden):
                raise InputError(
                    "The strategy changes a job's rows, batches or sharpness, which private steps "
                    "cannot follow. Leave out epsilon, or choose another strategy."
                )
            run = request.runs[visit.run]
            learner = workspace.learner(run)
            digest = _digest(request, visit, job, shard, learner.device)
            budget.charge(workspace, request, visit, digest.hex())
            keyed = replace(shard, key=hmac.digest(secret, digest, "sha256"))
            models.append(private_sgd.train(learner, job, keyed, run.training))
        return np.array(models)

    return train


def _digest(
    request: RoundRequest, visit: Visit, job: Job, shard: PrivateShard, device: str
) -> bytes:
    """Hash all that a job depends on. Equal noise on two different sums would cancel.

    That includes the device that really trains it, since dropout draws otherwise on a GPU.
    """
    run = request.runs[visit.run]
    who = (request.setup.study, run.trial, run.repeat, run.deal, visit.client.name, request.round)
    how = (run.task, replace(run.training, device=device), run.noise, run.algorithm, run.rounds)
    steps = (int(job.seed), float(job.lr), float(job.lr_ratio), float(job.proximal))
    digest = sha256(digest_of(__version__, who, how, steps))
    offset = np.zeros(0) if job.gradient_offset is None else job.gradient_offset
    for array in (job.model, offset, visit.shard_rows, shard.sizes, shard.rows.x, shard.rows.y):
        digest.update(digest_of(np.shape(array), np.asarray(array).dtype.str))
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
