"""The server's side of the cell rule: which inputs each run's exact sums leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clients.learners.registry import family_of
from clients.protocol import cells
from clients.protocol.cells import Spread
from clients.protocol.errors import Note, listing, warning
from clients.protocol.messages import CountCells, Setup
from clients.protocol.specs import Arrays, Schema
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.secure_sums import ask_for_total


def without_small_cells(plans: Sequence[Plan], setup: Setup, federation: Federation) -> list[Plan]:
    """Count the cells of the rows that these runs sum, and return the runs with `Task.left_out`."""
    members = tuple(tuple(zip(plan.clients, plan.rows, strict=True)) for plan in plans)
    least = federation.data_summary.min_count
    request = CountCells(setup, tuple(plan.run for plan in plans), members, least)
    spreads, replies = _spreads(request, federation), _ask(request, federation)
    ruled = []
    for number, (plan, spread) in enumerate(zip(plans, spreads, strict=True)):
        of_run = [{kind: own[number] for kind, own in reply.items()} for reply in replies]
        task = replace(plan.run.task, left_out=_left_out(plan, of_run, setup.schema, least, spread))
        ruled.append(replace(plan, run=replace(plan.run, task=task)))
    return ruled


def _ask(request: CountCells, federation: Federation) -> list[Arrays]:
    if request.setup.mask_keys and not federation.data_summary.simulated:
        return [ask_for_total(federation, request)]
    return federation.ask(request, everyone=True)


def _spreads(request: CountCells, federation: Federation) -> Sequence[Spread | None]:
    """Ask how each run's inputs are spread over the sites, if those want their own sums hidden.

    A refusal comes before the cells are counted, since one site's own cell tells if it has events.
    """
    data = federation.data_summary
    hides_sites = data.simulated or any(site.secure_sums for site in data.descriptions)
    if not (hides_sites and request.runs[0].pools_rows):
        return [None] * len(request.runs)
    replies = _ask(replace(request, of_sites=True), federation)
    spreads = [*map(Spread.from_rows, np.sum([reply["spread"] for reply in replies], axis=0))]
    for run, spread in zip(request.runs, spreads, strict=True):
        if run.task.has_sites:
            cells.refuse_singling_out(spread, request.setup.schema)
    return spreads


def _left_out(
    plan: Plan, replies: list[Arrays], schema: Schema, least: int, spread: Spread | None
) -> tuple[int, ...]:
    left_out = set[int]()
    for reply in replies:
        left_out.update(np.flatnonzero(reply.get("left out", ())).tolist())
    if counted := [reply["counts"] for reply in replies if "counts" in reply]:
        counts = cells.Counts(*np.sum(counted, axis=0))
        if family_of(plan.run.training.model).makes_predictions:
            left_out.update(cells.inputs_to_leave_out(counts, schema, least, spread))
        else:
            cells.refuse_leaving_out(counts, schema, least, within_sites=plan.run.task.has_sites)
    return tuple(sorted(left_out))


def notes_on(plans: Sequence[Plan], schema: Schema, least: int) -> Iterator[Note]:
    """Name the inputs that the runs leave out."""
    if not (inputs := sorted({at for plan in plans for at in plan.run.task.left_out})):
        return
    names = f"{len(inputs)} of them"
    if schema.columns:
        names = listing((schema.input_names[at] for at in inputs), 100)
    where = ""
    if len({plan.run.task.left_out for plan in plans}) > 1:
        where = f", each in some or all of the {len(plans)} runs"
    or_site, advice = "", ""
    if plans[0].run.pools_rows:
        or_site, advice = " or a single site", " Check that all sites share units and spellings."
    yield warning(
        f"inputs are left out{where}, because their sums would be about fewer than {least} people"
        f"{or_site}, or would give such sums away: {names}. No row is changed, and the model is "
        "that of the other inputs. So the categories that a column leaves out share one weight."
        + advice
    )
