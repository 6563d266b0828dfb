"""A node's side of the cell rule for exact solvers: count the cells, and leave inputs out."""

import numpy as np

from clients.data import cell_rule, near_copies
from clients.learners.effects import fitted_rows
from clients.learners.registry import encoder_of
from clients.protection.policy import UNLESS_REVEALING
from clients.protocol import cells
from clients.protocol.arrays import Array, Arrays, read_only
from clients.protocol.cells import Counts
from clients.protocol.errors import InputError
from clients.protocol.job import Shard
from clients.protocol.messages import CountCells, RoundRequest
from clients.protocol.model import Task
from clients.protocol.near_copies import inputs_to_leave_out, residuals_of_suspects
from clients.protocol.run import Run
from clients.workspace import Workspace


def cell_counts(workspace: Workspace, request: CountCells) -> Arrays:
    """Count the cells of each run's training rows. Without masks, a site judges them itself."""
    least = workspace.least_alone(request.masking)
    found: list[Array | int] = []
    for number, (run, members) in enumerate(zip(request.runs, request.members, strict=True)):
        dealt = workspace.dealt(run)
        by_client = [np.zeros(0, int)]  # so that a node without a member has sums too
        for client, n in members:
            if not workspace.site.name or client in workspace.clients:
                by_client.append(dealt.rows.members(dealt.rows_of(client, n).train))
        if least:
            left_out = _left_out_alone(workspace, run, np.concatenate(by_client), least)
            found.append(np.isin(range(run.task.inputs), left_out))
        else:
            found.append(sum(_sums(workspace, request, number, rows) for rows in by_client))
    return {"left out" if least else request.sums: np.array(found)}


def _sums(workspace: Workspace, request: CountCells, number: int, rows: Array) -> Array:
    """Return one client's sums for a run. In all but the counts, the outcome has no say."""
    run = request.runs[number]
    if request.sums == "counts":
        return _count_to_send(request, workspace, run, rows)
    table, scaling = workspace.dealt(run).rows, run.task.scaling
    if not workspace.learner(run).family.makes_predictions:
        rows = rows[~np.isnan(table.x[rows]).any(axis=1)]
    x, whose = table.x[rows], workspace.whose(rows)
    if request.sums == "spread":
        return cell_rule.spread(x, workspace.setup.schema, scaling)
    if request.sums == "span":
        return near_copies.usual_span(x, whose, scaling, request.least)
    return near_copies.residual_products(x, whose, scaling, request.residuals[number])


def _count_to_send(request: CountCells, workspace: Workspace, run: Run, rows: Array) -> Array:
    counts, table = _count(workspace, run, rows), workspace.dealt(run).rows
    policy = workspace.site.policy
    if run.task.has_sites and len(rows) and policy and not policy.revealing_models:
        _refuse_effects_of_few_counts(run.task, table.x[rows], table.y[rows])
    if request.masking:
        # A fit within sites skips one without events, which any exact total would name.
        hidden = slice(None) if run.task.has_sites else cells.UNUSUAL
        counts[hidden] = cell_rule.blurred(counts[hidden], request.least, table.x[rows])
    return counts


def _refuse_effects_of_few_counts(task: Task, x: Array, y: Array) -> None:
    """Refuse a fit within sites whose result so few counts decide that one can try them all."""
    if not task.classes and len(np.unique(y)) <= 2:
        raise InputError(
            "For a label with two values, the standard errors of differences within sites would "
            "tell each site's count of events. Leave out classes=none, to get odds ratios. "
            + UNLESS_REVEALING
        )
    has_two_values = len(np.unique(x[~np.isnan(x[:, 0]), 0])) <= 2
    if task.classes and len(task.columns) == 1 and has_two_values:
        raise InputError(
            "The exact odds ratios of a single column of categories or of two values would tell "
            "each site's count of events. Adjust for a column of numbers too, such as age. "
            + UNLESS_REVEALING
        )


def _count(workspace: Workspace, run: Run, rows: Array) -> Array:
    table = workspace.dealt(run).rows
    if not workspace.learner(run).family.makes_predictions:
        rows = rows[fitted_rows(table.x[rows], table.y[rows], run.task)]
    schema = workspace.setup.schema
    return cell_rule.count_cells(table.x[rows], table.y[rows], workspace.whose(rows), schema)


def _left_out_alone(workspace: Workspace, run: Run, rows: Array, least: int) -> list[int]:
    """Take all the server's steps, on one site's own sums."""
    counts = Counts(*_count(workspace, run, rows))
    left_out = cells.inputs_to_leave_out(counts, workspace.setup.schema, least)
    own = workspace.dealt(run).rows.x[rows], workspace.whose(rows), run.task.scaling
    residuals = residuals_of_suspects(near_copies.usual_span(*own, least), left_out)
    return left_out + inputs_to_leave_out(near_copies.residual_products(*own, residuals), least)


def shard_to_sum(workspace: Workspace, request: RoundRequest, run: Run, rows: Array) -> Shard:
    """Return rows for an algorithm that sums them. An input that is left out is 0 once scaled."""
    table, left_out = workspace.dealt(run).rows, list(run.task.left_out)
    if least := workspace.least_alone(request.masking):
        needed = _left_out_alone(workspace, run, rows, least)
        if not set(needed) <= set(left_out):
            raise InputError("The request would sum a small cell. Upgrade FedGen on the server.")
    x = np.array(encoder_of(workspace.learner(run), run.task)(table.x[rows]))
    if left_out:
        x.reshape(len(x), -1)[:, left_out] = 0
    return Shard(read_only(x), read_only(table.y[rows]))
