"""A node's side of the cell rule for exact solvers: count the cells, and leave inputs out."""

from functools import partial

import numpy as np

from clients.data import cell_rule
from clients.learners.effects import fitted_rows
from clients.learners.registry import encoder_of
from clients.protection.policy import UNLESS_REVEALING, Policy
from clients.protocol import cells
from clients.protocol.cells import Counts
from clients.protocol.errors import InputError
from clients.protocol.job import Shard
from clients.protocol.messages import CountCells, RoundRequest
from clients.protocol.specs import Array, Arrays, Run, read_only
from clients.workspace import Workspace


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
        hidden = slice(None) if run.task.has_sites else cells.UNUSUAL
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
