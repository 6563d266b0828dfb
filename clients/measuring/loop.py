"""A node's one loop for measuring: take the rows, protect them, sum, and weigh."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from clients.measuring.host import RunAtNode
from clients.measuring.scoring import personal_samples, with_global_scores
from clients.protection import small_counts
from clients.protection.traits import (
    ONLY_MASKED,
    READ_INPUTS,
    SMALL_CLASS,
    blank_small_clients,
    may_leave_alone,
    may_leave_masked,
)
from clients.protocol.arrays import Arrays
from clients.protocol.errors import warning
from clients.protocol.messages import ROWS, Reply, RoundRequest
from clients.protocol.metric import statistic_of
from clients.protocol.run import REPORTED, Measurement
from clients.protocol.statistic import (
    LARGE_CLASSES,
    WEIGHT,
    Reveals,
    Sample,
    Statistic,
)
from clients.workspace import Workspace

_NO_WEIGHT: Any = np.float64(0)


def measure(workspace: Workspace, request: RoundRequest, reply: Reply) -> None:
    """Add to the reply the measurements of the runs marked `scored`."""
    statistic = cache(statistic_of)
    for host, scored in with_global_scores(workspace, request, statistic):
        sizes = {str(name): scored[name].sizes for name in REPORTED if name in scored}
        _enter(reply, host, ROWS, sizes)
        samples = {
            "none": host.samples_for("none"),
            "global": scored,
            "personal": personal_samples(host, reply),
        }
        for one in host.due:
            for name in one.sets:
                _measure(reply, host, one, statistic(one), samples[one.model][name])
        if host.is_final and host.given.get(LARGE_CLASSES) == {}:
            reply.notes += (warning(SMALL_CLASS),)
        if host.has_small_counts and host.is_final:
            reply.notes += (small_counts.remark(workspace.site.name, host.least_alone),)


def _measure(
    reply: Reply, host: RunAtNode, measurement: Measurement, statistic: Statistic, rows: Sample
) -> None:
    """Add one measurement on one set of rows. A weight of NaN says that the site withholds it."""
    key, reveals = measurement.key(rows.name), statistic.reveals
    sums = reply.sums[host.number][key] = {WEIGHT: _NO_WEIGHT}
    if measurement.model != "none" and not len(rows.labels):
        return
    if _is_withheld(host, reveals, rows):
        sums[WEIGHT] = _NO_WEIGHT + np.nan
        return
    if reveals in READ_INPUTS:
        rows = host.with_inputs(rows)
    if host.least_alone:
        rows = _as_counted_alone(host, rows)

    if rows.name in measurement.rows and (not host.is_masked or may_leave_masked(reveals, rows)):
        sums |= rows.weight_sums | statistic.add_up(rows)
    if rows.name in measurement.by_client and host.is_final:
        figures = statistic.by_client(rows)
        blank_small_clients(reveals, rows, figures)
        _enter(reply, host, key, figures)


def _as_counted_alone(host: RunAtNode, rows: Sample) -> Sample:
    """Raise a lone site's small counts. Blank other losses if a rare class would dominate them."""
    has_small_class = small_counts.has_small_class(rows, host.least_alone)
    losses = {}
    for name, values in rows.losses.items():
        losses[name] = host.with_small_count_raised(values, rows.groups)
        if has_small_class and not small_counts.is_a_count(values):
            losses[name] = np.full(len(values), np.nan)
    return replace(rows, losses=losses)


def _is_withheld(host: RunAtNode, reveals: Reveals, rows: Sample) -> bool:
    if reveals == ONLY_MASKED and host.policy and not host.is_masked:
        return True  # an unseen site is no party to secure sums
    if not host.least_alone or may_leave_alone(reveals, rows, host.least_alone):
        return False
    host.has_small_counts = True
    return True


def _enter(reply: Reply, host: RunAtNode, group: str, arrays: Arrays) -> None:
    reply.enter(group, arrays, host.places, len(host.request.assignments.run))
