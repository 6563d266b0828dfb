"""A node's side of clients that train in turn or as one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clients.jobs import ShardRows, Visit
from clients.protocol.algorithm import Update
from clients.protocol.arrays import Array, add_to
from clients.protocol.messages import MODEL, Reply, RoundRequest
from clients.protocol.model import Layout


def in_order(request: RoundRequest, visits: list[Visit]) -> Iterable[list[Visit]]:
    """Split visits into groups that train side by side, one group after another."""
    if request.order == "side by side":
        return [visits]
    groups: dict[object, list[Visit]] = defaultdict(list)
    for visit in visits:
        groups[visit.client if request.order == "in turn" else visit.run].append(visit)
    if request.order == "in turn":
        return groups.values()
    return [[_as_one(group) for group in groups.values()]]


def _as_one(visits: list[Visit]) -> Visit:
    """Join a run's clients into one, whose shard is all their shards."""
    offsets = np.cumsum([0, *(len(visit.rows) for visit in visits[:-1])])
    positions = [visit.shard.positions + at for visit, at in zip(visits, offsets, strict=True)]
    return replace(
        visits[0],
        client="",
        weight=sum(visit.weight for visit in visits),
        rows=np.concatenate([visit.rows for visit in visits]),
        shard=ShardRows(np.concatenate(positions)),
        size=sum(visit.size for visit in visits),
    )


def first_models(request: RoundRequest) -> Array:
    """Return what each run's next job starts from, [runs, parameters]. `hand_on` changes it."""
    if request.order != "in turn":
        return request.models
    return (request.models if request.carried is None else request.carried).copy()


def hand_on(
    request: RoundRequest,
    reply: Reply,
    starts: Array,
    visits: list[Visit],
    models: Array,
    updates: list[Update],
    layout: Layout,
) -> None:
    """Give the next client these weights, but not the intercept. Sum how far the model moved."""
    intercept = layout.part("intercept")
    for at, (visit, model) in enumerate(zip(visits, models.astype(np.float32), strict=True)):
        if not updates or updates[at].model is not None:
            model[intercept] = request.models[visit.run, intercept]
            add_to(reply.sums[visit.run][MODEL], {"moved": model.astype(float) - starts[visit.run]})
            starts[visit.run] = model
