"""The jobs of private runs: their rows are hidden, their noise is keyed, and the budget pays."""

import hmac
import math
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import NoReturn

import numpy as np

from clients.privacy import private_sgd
from clients.privacy.private_sgd import PrivateShard
from clients.protocol import __version__
from clients.protocol.accounting import USUAL_DELTA, epsilon_of
from clients.protocol.arrays import Array
from clients.protocol.codec import digest_of
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest
from clients.protocol.run import Run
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
        _check_private(workspace, run, request)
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
            _charge(workspace, request, visit, digest.hex())
            keyed = replace(shard, key=hmac.digest(secret, digest, "sha256"))
            models.append(private_sgd.train(learner, job, keyed, run.training))
        return np.array(models)

    return train


def _check_private(workspace: Workspace, run: Run, request: RoundRequest) -> None:
    """Refuse a private run in which a row might count twice in an epoch, or move another.

    An honest server has refused these already, with the key's name.
    """
    assert run.noise
    data, deal = request.setup.data, run.deal
    is_scaled_by_rows = bool(workspace.pool and workspace.pool.dataset.reserves)
    is_private = (
        data.is_private
        and not (data.time_column or (data.trains_on_slice and is_scaled_by_rows) or deal.in_time)
        and not (run.training.steps or run.training.local or run.task.class_weights)
        and request.order != "as one"
        and run.training.epochs > 0
        and all(1e-9 < value < 1e9 for value in (run.noise.clip, run.noise.multiplier))
    )
    if not is_private:
        raise InputError("This run cannot be made private. Upgrade FedGen on the server.")


def _charge(workspace: Workspace, request: RoundRequest, visit: Visit, job: str) -> None:
    """Under a policy, enter a job's μ² in the ledger, or refuse the job. A repeat is free."""
    site, run, given = workspace.site, request.runs[visit.run], request.assignments
    assert run.noise
    if not (site.policy and workspace.pool):
        return
    # Shards are disjoint only if they are cut from the same rows, in the same order and number.
    counts = int(given.rows[visit.assignment]), int(given.shards[visit.assignment])
    whole = (workspace.pool.dataset.fingerprint, request.setup.data, counts)
    cut = sha256(digest_of(whole) + visit.client.rows.tobytes()).hexdigest()
    cost = run.training.epochs / run.noise.multiplier**2
    shard, study = int(given.shard[visit.assignment]), request.setup.study
    if not site.records.charge((job, study, cut, shard, cost), site.policy.most_mu_squared):
        spent = epsilon_of(math.sqrt(site.records.spent()), USUAL_DELTA)
        raise InputError(
            f"The site's budget of epsilon={site.policy.epsilon:g} does not cover this round, "
            f"since {spent:.3g} is spent. Only the site's owner can raise it, in policy.toml."
        )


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
