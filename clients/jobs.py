"""Which rows each job gets, and the job that a learner is handed."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from clients.data.near_copies import left_out_alone
from clients.data.split import row_sets
from clients.learners.registry import encoder_of
from clients.protocol.arrays import Array, read_only
from clients.protocol.errors import InputError
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest, receipt
from clients.protocol.model import Layout, Training
from clients.protocol.run import Run
from clients.protocol.seeds import batch_seed
from clients.workspace import Workspace


@dataclass(slots=True)
class ShardRows:
    """A shard as positions among its client's training rows; see `Job` for the steps.

    `groups` has the size of each of its groups, if there are any.
    """

    positions: Array
    receipt: tuple[int, int] = (0, 0)
    steps: list[Array] | None = None
    first_step: int = 0
    groups: Array | None = None


@dataclass(slots=True)
class Visit:
    """A job before any row is read. `rows` are all its client's training rows, in the table.

    `size` is their number, or that of their groups.
    """

    assignment: int
    run: int
    client: str
    weight: float
    rows: Array
    shard: ShardRows
    size: int

    @property
    def shard_rows(self) -> Array:
        """Where the shard's rows are in the table."""
        return self.rows[self.shard.positions]


def cut_shards(workspace: Workspace, request: RoundRequest, index: Array) -> list[Visit]:
    """Cut these assignments' shards; in the order of the clients, with equal shards together."""

    def limited(positions: Array, steps: list[Array] | None = None, first: int = 0) -> ShardRows:
        workspace.site.check_shard(len(positions))
        return ShardRows(positions, receipt(positions), steps, first)

    @cache
    def disjoint_shard(rows: int, shard: int, count: int) -> ShardRows:
        return limited(row_sets.shard_positions(rows, shard, count))

    given = request.assignments
    index = index[np.lexsort((given.shards[index], given.rows[index], given.client[index]))]
    dealt = {at: workspace.dealt(request.runs[at]) for at in set(given.run[index].tolist())}
    columns = (given.run, given.client, given.weight, given.rows, given.shard, given.shards)
    visits = []
    for at, number, client, weight, rows, shard, count in zip(
        index.tolist(), *(column[index].tolist() for column in columns), strict=True
    ):
        run, name = request.runs[number], request.names[client]
        if run.training.steps:
            cut = limited(*row_sets.step_positions(run, name, rows, shard, count))
        else:
            cut = disjoint_shard(rows, shard, count)
        table, train = dealt[number].rows, dealt[number].rows_of(name, rows).train
        if table.groups:  # the receipt stays that of the groups
            sizes = table.groups.sizes(train)
            edges = np.cumsum([0, *sizes])
            first, last = cut.positions[[0, -1]]
            positions = np.arange(edges[first], edges[last + 1])
            cut = replace(cut, positions=positions, groups=sizes[first : last + 1])
        visits.append(Visit(at, number, name, weight, table.members(train), cut, len(train)))
    return visits


def seed_of(request: RoundRequest, visit: Visit) -> int:
    """Return a job's seed. Under `steps`, randomness follows the step and not the round."""
    run = request.runs[visit.run]
    return batch_seed(run, visit.client, 0 if run.training.steps else request.round)


def step_count(training: Training, shard: ShardRows) -> int:
    """Return how many local steps the schedule has for a shard."""
    if shard.steps is not None:
        return len(shard.steps)
    return training.epochs * -(-len(shard.positions) // training.batch_size)


def make_job(
    request: RoundRequest, visit: Visit, shard: Shard, model: Array, layout: Layout
) -> Job:
    """Return the job of a visit that starts from `model`, [parameters]."""
    run, steps = request.runs[visit.run], visit.shard.steps
    if run.task.class_weights:
        steps = _weighted_batches(request, visit, shard.y)
    state = request.states[visit.assignment] if request.states else {}
    return Job(
        model=model.copy(),
        shard=shard,
        seed=seed_of(request, visit),
        client_rows=visit.size,
        steps=steps,
        first_step=visit.shard.first_step,
        lr=run.lr(request.round),
        lr_ratio=run.lr_ratio,
        step_count=step_count(run.training, visit.shard) if steps is None else len(steps),
        client=visit.client,
        round=request.round,
        layout=layout,
        start=read_only(request.models[visit.run, layout.trained]),
        received={name: read_only(array) for name, array in request.received[visit.run].items()},
        state={name: np.array(array) for name, array in state.items()},
        proximal=run.training.proximal,
        momentum=run.training.momentum,
        class_weights=run.task.class_weights,
        task=run.task,
        groups=visit.shard.groups,
        is_masked=request.masking is not None,
        batch_size=run.training.batch_size,
    )


def _weighted_batches(request: RoundRequest, visit: Visit, labels: Array) -> list[Array]:
    """Return batches in which a row comes up as often as its class's weight says, on average.

    That weighs the loss for every learner and trainer, and keeps the size of a step.
    """
    run, steps = request.runs[visit.run], visit.shard.steps
    rng, weights = np.random.default_rng(seed_of(request, visit)), np.array(run.task.class_weights)
    epochs = [np.concatenate(steps)] if steps else [np.arange(len(labels))] * run.training.epochs
    orders = []
    for rows in epochs:
        repeats = (weights[labels[rows]] + rng.random(len(rows))).astype(int)
        orders.append(rng.permutation(np.repeat(rows, repeats)))
    order = np.concatenate(orders) if any(map(len, orders)) else epochs[0][:1]
    size = run.training.batch_size
    return np.split(order, range(size, len(order), size))


def job_on(workspace: Workspace, request: RoundRequest, at: int, rows: Array) -> Job:
    """Return a job outside the schedule: one assignment's global model, on these dealt rows."""
    number, client = int(request.assignments.run[at]), request.names[request.assignments.client[at]]
    run = request.runs[number]
    inputs, size = workspace.encoded(run), len(rows)
    rows = workspace.dealt(run).rows.members(rows)
    inputs.prepare(rows)
    shard = Shard(read_only(inputs.take(rows)), read_only(workspace.dealt(run).rows.y[rows]))
    visit = Visit(at, number, client, 0.0, rows, ShardRows(np.arange(len(rows))), size)
    return make_job(request, visit, shard, request.models[number], workspace.learner(run).layout)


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
    x = np.array(encoder_of(workspace.learner(run), run.task)(table.x[rows]))
    if left_out:
        x.reshape(len(x), -1)[:, left_out] = 0
    return Shard(read_only(x), read_only(table.y[rows]))
