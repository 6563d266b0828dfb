"""A site's privacy budget: what it refuses, and what it charges for before it trains."""

import math
from hashlib import sha256

from clients.protocol.accounting import USUAL_DELTA, epsilon_of
from clients.protocol.codec import digest_of
from clients.protocol.errors import InputError
from clients.protocol.messages import RoundRequest
from clients.protocol.run import Run
from clients.visits import Visit
from clients.workspace import Workspace


def check_private(workspace: Workspace, run: Run, request: RoundRequest) -> None:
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


def charge(workspace: Workspace, request: RoundRequest, visit: Visit, job: str) -> None:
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
