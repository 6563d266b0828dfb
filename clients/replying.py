"""Entering what jobs have come to in a node's reply: as sums, or where it must be by client."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import daxpy

from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.arrays import Array, add_to
from clients.protocol.messages import JOB, MODEL, SENT, Reply, RoundRequest, with_entries
from clients.visits import Visits

_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2


def enter_jobs(request: RoundRequest, reply: Reply, visits: Visits, **values: ArrayLike) -> None:
    """Enter what the server gets of each of these jobs."""
    arrays = {name: np.asarray(own) for name, own in values.items()}
    reply.enter(JOB, arrays, visits.assignment, len(request.assignments.run))


def have_diverged(models: Array) -> Array:
    """Mark the models, or the sums of models, that are not finite in single precision."""
    with np.errstate(over="ignore", invalid="ignore"):
        return ~(np.vecdot(models, models) < _LARGEST_SQUARE)


def add_sums(reply: Reply, runs: Array, sums: Array) -> None:
    """Add some runs' weighted sums of trained models, [runs, parameters]."""
    for run, own in zip(runs.tolist(), sums, strict=True):
        total = reply.sums[run].setdefault(MODEL, {})
        total["sum"] = total["sum"] + own if "sum" in total else own


def add_models(request: RoundRequest, reply: Reply, visits: Visits, models: Array) -> None:
    """Add trained models [visits, parameters] to the sums."""
    diverged = have_diverged(models)
    enter_jobs(request, reply, visits, diverged=diverged)
    models[diverged] = 0
    totals = {at: reply.sums[at].setdefault(MODEL, {}) for at in set(visits.run.tolist())}
    for total in totals.values():
        if "sum" not in total:
            total["sum"] = np.zeros(models.shape[1])
    for run, weight, model in zip(visits.run.tolist(), visits.weight.tolist(), models, strict=True):
        daxpy(model, totals[run]["sum"], a=weight)  # in place, and keeping the GIL
    if request.each_model:
        each = ({MODEL: model} for model in models.astype(np.float32))
        entries = zip(visits.assignment.tolist(), each, strict=True)
        reply.models = with_entries(reply.models, entries, len(request.assignments.run))


def add_sent(
    request: RoundRequest,
    reply: Reply,
    visits: Visits,
    updates: list[Update],
    algorithm: Algorithm,
) -> None:
    """Add up what else clients send. Enter their next states, and what is needed by client."""
    for update, visit in zip(updates, visits, strict=True):
        sums = reply.sums[visit.run].setdefault(SENT, {})
        for name, sent in update.send.items():
            if np.ndim(sent) and np.size(sent) and np.shape(sent) == np.shape(sums.get(name, 0)):
                sums[name] = np.ascontiguousarray(sums[name])
                daxpy(np.ravel(sent), sums[name].reshape(-1), a=visit.weight)
            else:
                add_to(sums, {name: sent}, visit.weight)
    enter_jobs(request, reply, visits, bytes=np.array([update.size for update in updates], int))
    places, count = visits.assignment.tolist(), len(request.assignments.run)
    states = zip(places, (update.state for update in updates), strict=True)
    reply.states = with_entries(reply.states, states, count)
    if algorithm.needs_sent:
        copies = ({name: np.array(own) for name, own in update.send.items()} for update in updates)
        reply.sent = with_entries(reply.sent, zip(places, copies, strict=True), count)


def mark_silent(
    request: RoundRequest, reply: Reply, visits: Visits, models: Array, updates: list[Update]
) -> None:
    """Give clients that send no model the global one, which the server takes out of the sum."""
    are_silent = [update.model is None for update in updates]
    for visit, model, is_silent in zip(visits, models, are_silent, strict=True):
        if is_silent:
            model[:] = request.models[visit.run, : len(model)]
        sums = reply.sums[visit.run].setdefault(MODEL, {})
        add_to(sums, {"silent": np.array(is_silent)}, visit.weight)
    if request.each_model:
        enter_jobs(request, reply, visits, silent=are_silent)
