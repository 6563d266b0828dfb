"""A node's side of clients that train in turn or as one."""

from itertools import pairwise

import numpy as np

from clients.protocol.algorithm import Update
from clients.protocol.arrays import Array, add_to
from clients.protocol.messages import MODEL, Reply, RoundRequest
from clients.protocol.model import Layout
from clients.visits import Client, Cut, Visits


def in_order(request: RoundRequest, visits: Visits) -> list[Visits]:
    """Split visits into groups that train side by side, one group after another."""
    if request.order == "side by side":
        return [visits]
    if request.order == "as one":
        return [_as_one(visits)]
    clients = request.assignments.client[visits.assignment]
    edges = [0, *(1 + np.flatnonzero(np.diff(clients))), len(visits)]
    return [visits.take(slice(first, stop)) for first, stop in pairwise(edges)]


def _as_one(visits: Visits) -> Visits:
    """Join each run's clients into one, whose shard is all their shards."""
    runs, firsts = np.unique(visits.run, return_index=True)
    clients, cuts = [], []
    for run in runs:
        own = list(visits.take(visits.run == run))
        rows, units = [visit.client.rows for visit in own], [visit.client.units for visit in own]
        offsets = np.cumsum([0, *map(len, rows[:-1])])
        clients.append(Client("", own[0].client.run, np.concatenate(rows), np.concatenate(units)))
        positions = [visit.cut.positions + at for visit, at in zip(own, offsets, strict=True)]
        groups = [visit.cut.groups for visit in own if visit.cut.groups is not None]
        cuts.append(
            Cut(np.concatenate(positions), groups=np.concatenate(groups) if groups else None)
        )
    weights, each = np.bincount(visits.run, visits.weight)[runs], np.arange(len(runs))
    return Visits(visits.assignment[firsts], runs, weights, each, each, clients, cuts)


def first_models(request: RoundRequest) -> Array:
    """Return what each run's next job starts from, [runs, parameters]. `hand_on` changes it."""
    if request.order != "in turn":
        return request.models
    return (request.models if request.carried is None else request.carried).copy()


def hand_on(
    request: RoundRequest,
    reply: Reply,
    starts: Array,
    visits: Visits,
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
