"""A node's side of clients that train in turn or as one. `strategies/relay.py` is the other."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clients.jobs import ShardRows, Visit
from clients.protocol.algorithm import Update
from clients.protocol.arrays import Array
from clients.protocol.messages import RoundReply, RoundRequest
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


def first_models(request: RoundRequest, reply: RoundReply) -> Array:
    """Return what each run's next job starts from, [runs, parameters]. `hand_on` changes it."""
    if request.order != "in turn":
        return request.models
    reply.carried = (request.models if request.carried is None else request.carried).copy()
    return reply.carried


def hand_on(
    request: RoundRequest,
    reply: RoundReply,
    visits: list[Visit],
    models: Array,
    updates: list[Update],
    layout: Layout,
) -> None:
    """Where clients train in turn, give the next one these weights, but not the intercept."""
    if reply.carried is not None:
        runs, intercept = [visit.run for visit in visits], layout.part("intercept")
        models[:, intercept] = request.models[runs, intercept]
        sent = [update.model is not None for update in updates] or [True] * len(runs)
        reply.carried[np.compress(sent, runs)] = models[sent]
