"""Checks of a reply, before anything in it is used."""

from functools import lru_cache

import numpy as np

from clients.protocol.algorithm import Round
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import RunError
from clients.protocol.messages import RoundReply, RoundRequest, receipt
from clients.protocol.run import BY_CLIENT, Plugin, RowSet
from clients.protocol.seeds import step_batches


def audit(request: RoundRequest, reply: object, sender: str) -> RoundReply:
    """Return the reply if it has the shape asked for, is finite, and kept to the schedule."""
    who, given = f"Site {sender}" if sender else "A node", request.assignments
    if not isinstance(reply, RoundReply):
        raise RunError(f"{who} did not send what round {request.round} asked for.")
    if fault := _malformed(request, reply):
        raise RunError(f"{who} sent {fault} in round {request.round}. The reply was not used.")
    if given.trains.any():
        _check_receipts(request, reply.values["receipt"])
    if scores := reply.scores.get(RowSet.TRAINED):
        sharded = np.array([not run.training.steps for run in request.runs])
        due = given.rows * given.seen // given.shards
        wrong = (request.scored & sharded)[given.run] & (scores.rows != due)
        if wrong.any():
            raise RunError(
                f"Client {request.names[given.client[wrong.argmax()]]} measured its empirical risk "
                "on other rows than it has trained on."
            )
    return reply


def checked_update(updated: object, round_: Round, algorithm: Plugin) -> tuple[Array, Arrays]:
    """Return what an algorithm's `update` returned, if it is a model and a state."""
    named = f"strategy={algorithm.reference!r}"
    if not (isinstance(updated, tuple) and len(updated) == 2):
        raise RunError(f"{named}: `update` must return the model and the state.")
    if np.shape(updated[0]) != round_.model.shape:
        raise RunError(
            f"{named} returned a model of shape {np.shape(updated[0])}. It must have the shape of "
            f"round.model, {round_.model.shape}."
        )
    return updated


def _malformed(request: RoundRequest, reply: RoundReply) -> str:
    runs, count, stack = len(request.runs), len(request.assignments.run), request.models.shape
    has_risks = all(s in reply.scores and "risk" in reply.scores[s].losses for s in BY_CLIENT)
    if request.scored.any() and not request.buffers_only and not has_risks:
        return "no risks"
    arrays = list(reply.values.values())
    for scores in reply.scores.values():
        arrays += [scores.rows, *(array for table in scores.tables() for array in table.values())]
    lengths = {len(reply.states) or count, *map(len, arrays)}
    if lengths != {count} or {len(reply.sent), len(reply.evidence), len(reply.totals)} != {runs}:
        return "sums of the wrong shape"
    trains = bool(request.assignments.trains.any())
    expected: list[tuple[bool, Array | None, tuple[int, ...]]] = [
        (trains or request.buffers_only, reply.models, stack),
        (trains, reply.values.get("receipt"), (count, 2)),
        (trains, reply.values.get("steps"), (count,)),
        (trains, reply.values.get("diverged"), (count,)),
        (trains and request.each_model, reply.values.get("model"), (count, stack[1])),
        (trains and request.order == "in turn", reply.carried, stack),
    ]
    for _, array, shape in filter(lambda entry: entry[0], expected):
        if array is None or array.shape != shape:
            return f"an array of shape {getattr(array, 'shape', None)} in place of {shape}"
        if not np.isfinite(array).all():
            return "values that are not finite"
    return ""


def _check_receipts(request: RoundRequest, receipts: Array) -> None:
    """Compare with the schedule's positions, worked out here and not by the client's slicer."""
    given = request.assignments
    active = np.flatnonzero(given.trains)
    columns = np.stack([given.run, given.client, given.rows, given.shard, given.shards], axis=1)
    due, steps_of = [], [run.training.steps for run in request.runs]
    for number, client, rows, shard, shards in columns[active].tolist():
        if steps := steps_of[number]:
            first, stop = steps * shard // shards, steps * (shard + 1) // shards
            batches = step_batches(request.runs[number], request.names[client], rows, first, stop)
            due.append(receipt(np.unique(np.concatenate(batches))))
        else:
            due.append(_shard_receipt(rows, shard, shards))
    if (wrong := (receipts[active] != np.array(due)).any(axis=1)).any():
        at = active[wrong.argmax()]
        raise RunError(
            f"Client {request.names[given.client[at]]} broke the shard limit in round "
            f"{request.round}: the {receipts[at, 0]} rows that it trained on are not the "
            f"{due[wrong.argmax()][0]} of its shard {given.shard[at] + 1}. The run was stopped."
        )


@lru_cache(maxsize=4096)
def _shard_receipt(rows: int, shard: int, shards: int) -> tuple[int, int]:
    return receipt(np.arange(shard * rows // shards, (shard + 1) * rows // shards))
