"""The table of all sites' people together, overall and by outcome, under secure sums.

It takes three exchanges, so that each total is known to be safe before it is asked for: the counts
of everyone, the counts by outcome, and the sums of the numbers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE, Counts, Spread, inputs_to_leave_out, is_small
from clients.protocol.data import Schema
from clients.protocol.messages import Setup
from clients.protocol.model import Task
from clients.protocol.run import RowSet
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.patient_sums import PatientSums
from fedgen_flwr.statistics.site_table import MOST_DESCRIBED, decimals_for, headings, hidden_cells
from strategies.delivery import ask_before_training
from strategies.federation import Federation
from strategies.schedule import Plan

EVERYONE = "all"
_MOST_OUTCOMES = 6
_NON_ZERO = Counts._fields.index("non_zero")


def described(plan: Plan, setup: Setup, federation: Federation) -> list[dict[str, Any]]:
    """Return the table's records; none without masks, or if the sites may not send such sums."""
    data, schema, task = federation.data_summary, setup.schema, plan.run.task
    is_allowed = not (setup.data.is_private or any(site.budget for site in data.descriptions))
    has_sites = plan.run.pools_rows and 0 < sum(c.width for c in schema.columns) <= MOST_DESCRIBED
    if not (is_allowed and has_sites):
        return []
    least = max(data.min_count, FEWEST_PEOPLE)
    sums = measuring(PatientSums, RowSet.ALL, model="none", least=least)
    members = [(plan.run, dict(zip(plan.clients, plan.rows, strict=True)))]

    def ask(**given: Array) -> Arrays:
        return ask_before_training(federation, setup, sums, members, [given])[0]

    is_overall = (np.arange(1 + task.classes) == 0)[:, None, None]
    first = ask(counts=is_overall, spread=np.array(True))
    counts, overall = first["counts"], Counts(*first["counts"][0, 0])
    may_count = np.zeros(counts.shape[1:], bool)
    if 0 < task.classes <= _MOST_OUTCOMES and overall.non_zero[-task.classes :].min() >= least:
        may_count[1:] = _countable(overall, Spread.from_rows(first["spread"]), schema, task, least)
        # Of held-out people the server has no sums by outcome, so it needs no such counts.
        counts = counts + ask(counts=np.array([may_count, may_count, 0 * may_count]))["counts"]
    else:
        counts, may_count = counts[:, :1], may_count[:1]
    may_count[0] = True

    may_sum = np.zeros((1 + task.classes, task.inputs + 1), bool)
    may_sum[: len(may_count)] = _summable(counts, may_count, schema, least)
    moments = ask(moments=may_sum[:, None])["moments"]
    cells = np.where(may_count, counts[0], np.nan)
    moments = np.where(may_sum[:, None], moments, np.nan)[: len(cells)]
    return list(_records(cells, moments, schema, task, least))


def _countable(overall: Counts, spread: Spread, schema: Schema, task: Task, least: int) -> Array:
    """Mark the counts [fields, entries] that tell no site's events and no few people's outcome."""
    is_allowed = np.zeros(np.shape(overall), bool)
    is_allowed[_NON_ZERO, : task.inputs] = is_allowed[_NON_ZERO, -task.classes :] = True
    is_local = spread.marks_sites | spread.is_of_one_site
    for number, (column, start) in enumerate(zip(schema.columns, schema.starts, strict=True)):
        if column.kind != "category":  # its mean needs the count of its values, and so of its gaps
            gaps = task.inputs + 2 * number + 1
            is_allowed[:, start] = not (is_local[gaps] or is_small(overall.non_zero[gaps], least))
    is_allowed[:, [*task.left_out, *inputs_to_leave_out(overall, schema, least, spread)]] = False
    return is_allowed


def _summable(counts: Array, may_count: Array, schema: Schema, least: int) -> Array:
    """Mark the numbers [groups, inputs and the label] whose sums are about enough people.

    So must their differences be from the sums that trained and scaled the model.
    """
    parts = Counts(*np.moveaxis(counts, 2, 0))
    # Each site has its own usual value, so a few people can be all that their site has.
    has_few_zeros = (parts.unusual == 0) & is_small(parts.known - parts.non_zero, least)
    is_about_few = np.any(parts.single_out(least) | has_few_zeros, axis=0)
    is_safe: Array = np.all(may_count, axis=1) & ~is_about_few
    is_safe[1:] &= is_safe.all(axis=0)  # one class's sums are everyone's less the others'
    inputs = schema.shape[0]
    is_number = np.append(np.isin(range(inputs), schema.number_inputs), not schema.classes)
    return np.asarray(is_safe[:, [*range(inputs), -1]] & is_number)


def _records(
    cells: Array, moments: Array, schema: Schema, task: Task, least: int
) -> Iterator[dict[str, Any]]:
    """Yield the entries of `site_table.headings` for each group. What is not known is NaN."""
    counts = Counts(*np.moveaxis(cells, 1, 0))
    classes = counts.non_zero[:, -task.classes :]
    people = classes.sum(axis=1) if task.classes else counts.known[:, -1]
    centres = [*task.scaling.mean, *task.label_scaling.mean]
    nothing = np.full(len(people), np.nan)

    def mean(at: int) -> list[Array]:
        known, (total, squares) = np.maximum(counts.known[:, at], 2), moments[:, :, at].T
        total = np.where(counts.known[:, at] > 0, total, np.nan)
        variance = np.maximum(squares - total**2 / known, 0) / (known - 1)
        return [*_as_printed(centres[at] + total / known, np.sqrt(variance)), nothing]

    def shares(sizes: Array) -> Iterator[list[Array]]:
        for shown in _publishable(sizes, people, least).T:
            yield [shown / people, nothing, shown]

    entries = [[people, nothing, nothing]]
    if task.classes:
        entries += shares(classes)
    else:
        entries.append(mean(-1))
    for column, start in zip(schema.columns, schema.starts, strict=True):
        if column.kind != "category":
            entries.append(mean(start))
        first = start if column.kind == "category" else start + 1
        entries += shares(counts.non_zero[:, first : start + column.width])

    named = [("people", "count"), *list(headings(schema, has_groups=False))[1:]]
    groups = [EVERYONE, *(f"outcome = {name}" for name in schema.classes)]
    for group, own in zip(groups, np.array(entries).transpose(2, 0, 1).tolist(), strict=False):
        for (variable, kind), (value, deviation, count) in zip(named, own, strict=True):
            figures = {"value": value, "deviation": deviation, "count": count}
            yield {"group": group, "variable": variable, "kind": kind} | figures


def _as_printed(means: Array, deviations: Array) -> Array:
    """Keep three digits of a deviation, as further ones of a mean would tell its count of gaps."""
    rows = zip(means.tolist(), deviations.tolist(), map(decimals_for, deviations), strict=True)
    return np.array([(round(mean, at), round(deviation, at)) for mean, deviation, at in rows]).T


def _publishable(sizes: Array, people: Array, least: int) -> Array:
    """Blank a column's small cells [groups, cells], and those from which they would follow."""
    rest = people - np.nansum(sizes, axis=1)
    each = np.column_stack([np.nan_to_num(sizes), rest])
    is_hidden = np.array([hidden_cells(own, least) for own in each])[:, :-1] | np.isnan(sizes)
    is_hidden[1:] = is_hidden.any(axis=0)
    return np.where(is_hidden, np.nan, sizes)
