"""Exact sums over rows, for scaling and exact solvers, under the cell rule."""

from functools import partial

import numpy as np

from clients import site_table
from clients.data import cell_rule
from clients.learners.effects import fitted_rows
from clients.learners.registry import encoder_of
from clients.protection.policy import UNLESS_REVEALING, Policy
from clients.protocol import cells
from clients.protocol.bins import count_on_grid
from clients.protocol.cells import Counts
from clients.protocol.errors import InputError
from clients.protocol.job import Shard
from clients.protocol.messages import ColumnSums, CountCells, RoundRequest, SumColumns
from clients.protocol.specs import Array, Arrays, Run, read_only
from clients.workspace import Workspace

_MOST_DECIMALS = 12
_UNUSUAL = Counts._fields.index("unusual")
"""It is counted from each site's own commonest value, so its exact total can tell one site's."""


def column_sums(workspace: Workspace, request: SumColumns) -> ColumnSums:
    """Sum the inputs that are numbers, and last the label, over each client's reserved slice."""
    assert workspace.pool
    assert workspace.rows
    site, schema, slices = workspace.site, request.setup.schema, workspace.pool.reserved
    if site.unseen:  # its sums would not be used, so they do not leave
        slices = {client: dealt[:0] for client, dealt in slices.items()}
    elif workspace.pool.dataset.reserves:
        site.check_slice(min(map(len, slices.values())))
    by_client = [_sum_slice(workspace, request, dealt) for dealt in slices.values()]
    sums = {name: np.array([own[name] for own in by_client]) for name in by_client[0]}

    on_grid = np.zeros(0)
    if request.grid is not None:  # a group's first row stands for it, so that people are counted
        dealt = [slices[client] for client in slices if client in (request.clients or slices)]
        first_rows = np.concatenate([workspace.pool.test[:0], *dealt])
        on_grid = count_on_grid(workspace.rows.x[first_rows], schema, request.grid)
    described = site_table.describe(workspace) if request.describes else ()
    return ColumnSums(tuple(slices), sums, on_grid, described)


def _sum_slice(workspace: Workspace, request: SumColumns, dealt: Array) -> Arrays:
    assert workspace.rows
    schema, rows = request.setup.schema, workspace.rows.members(dealt)
    x, y, whose = workspace.rows.x[rows], workspace.rows.y[rows], workspace.whose(rows)
    label = np.zeros(len(y)) if schema.classes else y
    if schema.columns:
        values = np.column_stack([x[:, schema.number_inputs], label]).astype(np.float64)
    else:  # images are summed by channel, and each pixel counts as a row
        pixels = x.reshape(-1, x.shape[-1]).astype(np.float64)
        values, whose = np.column_stack([pixels, np.resize(label, len(pixels))]), None
    counts, magnitudes = cell_rule.count_values(values, whose), _magnitudes(values)
    if request.masking:
        counts[_UNUSUAL] = cell_rule.blurred(counts[_UNUSUAL], request.least, values)
    moments = _moments(values)
    if request.summed is not None:
        moments[:, np.isin(range(values.shape[1]), request.summed, invert=True)] = 0

    classes = np.arange(len(schema.classes) if request.counts_classes else 0)
    is_class = (y[:, None] == classes).astype(float)
    if least := workspace.least_alone(request.masking):
        is_kept_back = Counts(*counts).single_out(least)
        moments[:, is_kept_back] = counts[:] = 0
        of_classes = Counts(*cell_rule.count_values(is_class, workspace.whose(rows)))
        if cells.is_small(of_classes.non_zero, least).any():
            raise InputError(
                f"Among the rows reserved for scaling, a class has fewer than min-count={least}, "
                "and class-weight would give them away. Set secure-sums=true, or do without it."
            )
    return {
        "moments": moments,
        "counts": counts,
        "magnitudes": magnitudes,
        "classes": is_class.sum(axis=0),
    }


def _moments(x: Array) -> Array:
    """Return [3, columns]: the values' count, their sum, and their scatter about their mean."""
    count, total = (~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)
    return np.array([count, total, np.nansum((x - total / np.maximum(count, 1)) ** 2, axis=0)])


def _magnitudes(x: Array) -> Array:
    """Return [3, columns]: whether any value is not 0, their power of ten, and their decimals."""
    sizes = np.nan_to_num(np.abs(x))
    count = np.count_nonzero(sizes, axis=0)
    means = np.where(count, sizes.sum(axis=0) / np.maximum(count, 1), 1)
    decimals = np.zeros(x.shape[1])
    for tried in range(_MOST_DECIMALS):
        open_ = sizes[:, decimals == tried]
        is_exact = np.isclose(open_.round(tried), open_, rtol=2e-7, atol=0)  # as float32 allows
        decimals[decimals == tried] += ~is_exact.all(axis=0)
    return np.array([count > 0, np.log10(means).round(), decimals])


def cell_counts(workspace: Workspace, request: CountCells) -> Arrays:
    """Count the cells of each run's training rows. Without masks, a site judges them itself."""
    least, found = workspace.least_alone(request.masking), []
    count = _spread if request.of_sites else partial(_count_to_send, request)
    for run, members in zip(request.runs, request.members, strict=True):
        dealt, total = workspace.dealt(run), count(workspace, run, np.zeros(0, int))
        for client, n in members:
            if not workspace.site.name or client in workspace.clients:
                total += count(workspace, run, dealt.rows.members(dealt.rows_of(client, n).train))
        if least:
            total = np.isin(range(run.task.inputs), _left_out_alone(workspace, run, total, least))
        found.append(total)
    if least:
        return {"left out": np.array(found)}
    return {"spread" if request.of_sites else "counts": np.array(found)}


def _count_to_send(request: CountCells, workspace: Workspace, run: Run, rows: Array) -> Array:
    counts, table = _count(workspace, run, rows), workspace.dealt(run).rows
    if run.task.has_sites and not run.task.classes and len(rows):
        _refuse_differences_of_risks(table.y[rows], workspace.site.policy)
    if request.masking:
        # A fit within sites skips one without events, which any exact total would name.
        hidden = slice(None) if run.task.has_sites else _UNUSUAL
        counts[hidden] = cell_rule.blurred(counts[hidden], request.least, table.x[rows])
    return counts


def _refuse_differences_of_risks(y: Array, policy: Policy | None) -> None:
    """The squares of 0s and 1s about each site's mean add up to a sum that few counts fit."""
    if policy and not policy.revealing_models and len(np.unique(y)) <= 2:
        raise InputError(
            "For a label with two values, the standard errors of differences within sites would "
            "tell each site's count of events. Leave out classes=none, to get odds ratios. "
            + UNLESS_REVEALING
        )


def _spread(workspace: Workspace, run: Run, rows: Array) -> Array:
    """Say how a client's inputs are spread. The outcome has no say in which rows count."""
    table = workspace.dealt(run).rows
    if not workspace.learner(run).family.makes_predictions:
        rows = rows[~np.isnan(table.x[rows]).any(axis=1)]
    return cell_rule.spread(table.x[rows], workspace.setup.schema, run.task.scaling)


def _count(workspace: Workspace, run: Run, rows: Array) -> Array:
    table = workspace.dealt(run).rows
    if not workspace.learner(run).family.makes_predictions:
        rows = rows[fitted_rows(table.x[rows], table.y[rows], run.task)]
    schema = workspace.setup.schema
    return cell_rule.count_cells(table.x[rows], table.y[rows], workspace.whose(rows), schema)


def _left_out_alone(workspace: Workspace, run: Run, counts: Array, least: int) -> list[int]:
    return cells.inputs_to_leave_out(Counts(*counts), workspace.setup.schema, least)


def shard_to_sum(workspace: Workspace, request: RoundRequest, run: Run, rows: Array) -> Shard:
    """Return rows for an algorithm that sums them. An input that is left out is 0 once scaled."""
    table, left_out = workspace.dealt(run).rows, list(run.task.left_out)
    if least := workspace.least_alone(request.masking):
        needed = _left_out_alone(workspace, run, _count(workspace, run, rows), least)
        if not set(needed) <= set(left_out):
            raise InputError("The request would sum a small cell. Upgrade FedGen on the server.")
    x = np.array(encoder_of(workspace.learner(run), run.task)(table.x[rows]))
    if left_out:
        x.reshape(len(x), -1)[:, left_out] = 0
    return Shard(read_only(x), read_only(table.y[rows]))
