"""Checks of a reply, before anything in it is used."""

from functools import lru_cache

import numpy as np

from clients.protocol.algorithm import Round
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import RunError
from clients.protocol.messages import JOB, MODEL, ROWS, Reply, RoundRequest, receipt
from clients.protocol.run import Plugin, RowSet
from clients.protocol.seeds import step_batches


def audit(request: RoundRequest, reply: object, sender: str) -> Reply:
    """Return the reply if it has the shape asked for, is finite, and kept to the schedule."""
    who, given = f"Site {sender}" if sender else "A node", request.assignments
    if not isinstance(reply, Reply):
        raise RunError(f"{who} did not send what round {request.round} asked for.")
    if fault := _malformed(request, reply):
        raise RunError(f"{who} sent {fault} in round {request.round}. The reply was not used.")
    if given.trains.any():
        _check_receipts(request, reply.by_client[JOB]["receipt"])
    if (trained := reply.by_client.get(ROWS, {}).get(RowSet.TRAINED)) is not None:
        sharded = np.array([not run.training.steps for run in request.runs])
        due = given.rows * given.seen // given.shards
        wrong = (request.scored & sharded)[given.run] & (trained != due)
        if wrong.any():
            raise RunError(
                f"Client {request.names[given.client[wrong.argmax()]]} was scored on other "
                "training rows than it has trained on."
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


def _malformed(request: RoundRequest, reply: Reply) -> str:
    clients = request.assignments
    count, arrays = len(clients.run), (a for own in reply.by_client.values() for a in own.values())
    lists = (len(own) or count for own in (reply.states, reply.sent, reply.models))
    if {*lists, *map(len, arrays)} != {count} or len(reply.sums) != len(request.runs):
        return "sums of the wrong shape"
    for number in np.flatnonzero(request.scored).tolist():
        for one in request.runs[number].due_in(request.round):
            if not all(one.key(rows) in reply.sums[number] for rows in one.rows):
                return f"no sums for {one.name}"
    return _malformed_training(request, reply) if clients.trains.any() else ""


def _malformed_training(request: RoundRequest, reply: Reply) -> str:
    clients, size = request.assignments, request.models.shape[1]
    count, jobs = len(clients.run), reply.by_client.get(JOB, {})
    expected: list[tuple[Array | None, tuple[int, ...]]] = [
        (jobs.get("receipt"), (count, 2)),
        (jobs.get("steps"), (count,)),
        (jobs.get("diverged"), (count,)),
    ]
    for number in set(clients.run[clients.trains].tolist()):
        if request.runs[number].sends_model:
            expected.append((reply.sums[number].get(MODEL, {}).get("sum"), (size,)))
    if request.each_model:
        for at in np.flatnonzero(clients.trains).tolist():
            expected.append((reply.models[at].get(MODEL) if reply.models else None, (size,)))
    for array, shape in expected:
        if array is None or array.shape != shape:
            return f"an array of shape {getattr(array, 'shape', None)} in place of {shape}"
        if not np.isfinite(array).all():
            return "values that are not finite"
    return ""


def _check_receipts(request: RoundRequest, receipts: Array) -> None:
    """Compare with the schedule's positions, worked out here and not by the client's slicer."""
    trains = request.assignments.trains
    jobs, receipts = request.assignments.take(trains), receipts[trains]
    cuts = jobs.rows.tolist(), jobs.shard.tolist(), jobs.shards.tolist()
    due = np.array(list(map(_shard_receipt, *cuts)))
    for at in np.flatnonzero(np.take([run.training.steps for run in request.runs], jobs.run)):
        run, (rows, shard, shards) = request.runs[jobs.run[at]], (own[at] for own in cuts)
        first, stop = (run.training.steps * edge // shards for edge in (shard, shard + 1))
        batches = step_batches(run, request.names[jobs.client[at]], rows, first, stop)
        due[at] = receipt(np.unique(np.concatenate(batches)))
    if (is_wrong := (receipts != due).any(axis=1)).any():
        at = is_wrong.argmax()
        raise RunError(
            f"Client {request.names[jobs.client[at]]} broke the shard limit in round "
            f"{request.round}: the {receipts[at, 0]} rows that it trained on are not the "
            f"{due[at, 0]} of its shard {jobs.shard[at] + 1}. The run was stopped."
        )


@lru_cache(maxsize=4096)
def _shard_receipt(rows: int, shard: int, shards: int) -> tuple[int, int]:
    return receipt(np.arange(shard * rows // shards, (shard + 1) * rows // shards))
