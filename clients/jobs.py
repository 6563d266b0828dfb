"""The job that a learner is handed."""

import numpy as np

from clients.data.near_copies import left_out_alone
from clients.protocol.arrays import Array, read_only
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard, weights_of_rows
from clients.protocol.messages import RoundRequest
from clients.protocol.model import Layout, Training
from clients.protocol.run import Run
from clients.visits import Cut, Visit
from clients.workspace import Workspace


def step_count(training: Training, cut: Cut) -> int:
    """Return how many local steps the schedule has for a shard."""
    if cut.steps is not None:
        return len(cut.steps)
    return training.epochs * -(-len(cut.positions) // training.batch_size)


def _weighs_rows(run: Run, cut: Cut, rows_per_group: float) -> bool:
    """Return whether a shard's rows differ in weight. Private steps weigh groups themselves."""
    has_uneven_groups = cut.groups is not None and (cut.groups != rows_per_group).any()
    return bool(run.task.class_weights or (has_uneven_groups and not run.noise))


def make_job(
    request: RoundRequest, visit: Visit, shard: Shard, model: Array, layout: Layout
) -> Job:
    """Return the job of a visit that starts from `model`, [parameters]."""
    run, steps = request.runs[visit.run], visit.cut.steps
    if _weighs_rows(run, visit.cut, request.setup.rows_per_group):
        steps = _weighted_batches(request, visit, shard.y)
    state = request.states[visit.assignment] if request.states else {}
    return Job(
        model=model,
        shard=shard,
        seed=visit.client.seed(request.round),
        client_rows=len(visit.client.units),
        steps=steps,
        first_step=visit.cut.first_step,
        lr=run.lr(request.round),
        lr_ratio=run.lr_ratio,
        step_count=step_count(run.training, visit.cut) if steps is None else len(steps),
        client=visit.client.name,
        round=request.round,
        layout=layout,
        start=read_only(request.models[visit.run, layout.trained]),
        received={name: read_only(array) for name, array in request.received[visit.run].items()},
        state={name: np.array(array) for name, array in state.items()},
        proximal=run.training.proximal,
        momentum=run.training.momentum,
        class_weights=run.task.class_weights,
        task=run.task,
        groups=visit.cut.groups,
        is_masked=request.masking is not None,
        batch_size=run.training.batch_size,
    )


def _weighted_batches(request: RoundRequest, visit: Visit, labels: Array) -> list[Array]:
    """Return batches in which a row comes up as often as its weight says, on average.

    That weighs the loss for every learner and trainer, and keeps the size of a step.
    """
    run, steps = request.runs[visit.run], visit.cut.steps
    rng, groups = np.random.default_rng(visit.client.seed(request.round)), visit.cut.groups
    weights = weights_of_rows(labels, groups, run.task.class_weights)
    if groups is not None:  # a group gets as many steps at one client as at another
        weights *= request.setup.rows_per_group
    epochs = [np.concatenate(steps)] if steps else [np.arange(len(labels))] * run.training.epochs
    orders = []
    for rows in epochs:
        repeats = (weights[rows] + rng.random(len(rows))).astype(int)
        orders.append(rng.permutation(np.repeat(rows, repeats)))
    order = np.concatenate(orders) if any(map(len, orders)) else epochs[0][:1]
    size = run.training.batch_size
    return np.split(order, range(size, len(order), size))


def shard_to_sum(workspace: Workspace, request: RoundRequest, run: Run, rows: Array) -> Shard:
    """Return rows for an algorithm that sums them. An input that is left out is 0 once scaled."""
    table, left_out = workspace.dealt(run).rows, list(run.task.left_out)
    if least := workspace.least_alone(request.masking):
        needed = left_out_alone(
            table.x[rows],
            table.y[rows],
            workspace.whose(rows),
            request.setup.schema,
            run.task.scaling,
            least,
        )
        if not set(needed) <= set(left_out):
            raise InputError("The request would sum a small cell. Upgrade FedGen on the server.")
    x = np.array(workspace.encoder(run)(table.x[rows]))
    if left_out:
        x.reshape(len(x), -1)[:, left_out] = 0
    return Shard(read_only(x), read_only(table.y[rows]))
