"""Exact sums over rows, for scaling and exact solvers, under the cell rule."""

import numpy as np

from clients import site_table
from clients.data import cell_rule
from clients.learners.registry import encoder_of
from clients.protocol.bins import count_on_grid
from clients.protocol.errors import InputError
from clients.protocol.job import Shard
from clients.protocol.messages import ColumnSums, RoundRequest, SumColumns
from clients.protocol.specs import Array, Run, read_only
from clients.workspace import Workspace


def column_sums(workspace: Workspace, request: SumColumns) -> ColumnSums:
    """Sum the inputs, and last a regression's label, over each client's reserved slice."""
    assert workspace.pool
    assert workspace.rows
    schema = request.setup.schema
    slices, classes = workspace.pool.reserved, len(schema.classes)
    if request.masking and not workspace.site.name:  # a simulated node acts as one client
        slices = {request.masking.party: slices[request.masking.party]}
    sums, counts, on_grid = [], [], []
    for client, dealt in slices.items():
        rows = workspace.rows.members(dealt)
        x, y = workspace.rows.x[rows], workspace.rows.y[rows]
        label = y[:, None] * (not classes)
        if least := workspace.min_count:
            people = workspace.pool.dataset.people
            x = cell_rule.merged(workspace.rows.x, schema.columns, people, rows, least)
            if not classes:
                label = cell_rule.merged(workspace.rows.y[:, None], (), people, rows, least)
            if request.counts_classes and not request.masking:
                _refuse_small_class(workspace, y, rows, "reserved for scaling", "class-weight")
        inputs = x.reshape(-1, x.shape[-1])  # images are summed by channel
        sums.append(np.hstack([_moments(inputs), _moments(label)]))
        counts.append((y[:, None] == np.arange(classes * request.counts_classes)).sum(axis=0))
        if request.grid is not None and client in (request.clients or slices):
            on_grid.append(x)
    cells = np.zeros(0)
    if request.grid is not None:
        cells = count_on_grid(np.concatenate([x[:0], *on_grid]), schema, request.grid)
    described = site_table.describe(workspace) if request.describes else ()
    return ColumnSums(tuple(slices), np.array(sums, np.float64), np.array(counts), cells, described)


def _moments(x: Array) -> Array:
    """Return [3, columns]: the values' count, their sum, and their scatter about their mean."""
    x = x.astype(np.float64)
    count, total = (~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)
    return np.array([count, total, np.nansum((x - total / np.maximum(count, 1)) ** 2, axis=0)])


def shard_to_sum(workspace: Workspace, request: RoundRequest, run: Run, rows: Array) -> Shard:
    """Return rows for an algorithm that sums them, with the small cells merged."""
    table = workspace.dealt(run).rows
    if not workspace.min_count:
        return Shard(workspace.encoded(run).take(rows), table.y[rows])
    if not request.masking:
        _refuse_small_class(workspace, table.y[rows], rows, "to be summed", "the exact solver")
    columns, people = request.setup.schema.columns, _people(workspace, len(table.y))
    if workspace.learner(run).family.makes_predictions:
        x = cell_rule.merged(table.x, columns, people, rows, workspace.min_count)
    else:
        cell_rule.refuse_small_cells(table.x, columns, people, rows, workspace.min_count)
        x = table.x[rows]
    encode = encoder_of(workspace.learner(run), run.task)
    return Shard(read_only(encode(x)), read_only(table.y[rows]))


def _people(workspace: Workspace, rows: int) -> Array | None:
    people = workspace.pool.dataset.people if workspace.pool else None
    return None if people is None else np.resize(people, rows)  # noisy copies follow the rows


def _refuse_small_class(
    workspace: Workspace, labels: Array, rows: Array, which: str, user: str
) -> None:
    people = _people(workspace, rows.max() + 1)
    if cell_rule.has_small_class(labels, people, rows, workspace.min_count):
        raise InputError(
            f"Among a client's rows {which}, a class has fewer than min-count="
            f"{workspace.min_count}, and {user} would give them away. Set secure-sums=true, "
            f"or do without {user}."
        )
