"""The server's side of the cell rule: which inputs each run's exact sums leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clients.learners.registry import family_of
from clients.protocol import cells, near_copies
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import Spread
from clients.protocol.data import Schema
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.messages import CountCells, Setup
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.secure_sums import ask_for_total


def without_small_cells(plans: Sequence[Plan], setup: Setup, federation: Federation) -> list[Plan]:
    """Count the cells of the rows that these runs sum, and return the runs with `Task.left_out`."""
    members = tuple(tuple(zip(plan.clients, plan.rows, strict=True)) for plan in plans)
    least = federation.data_summary.min_count
    request = CountCells(setup, tuple(plan.run for plan in plans), members, least)
    spreads, replies = _spreads(request, federation), _ask(request, federation)
    left_outs = []
    for number, (plan, spread) in enumerate(zip(plans, spreads, strict=True)):
        of_run = [{kind: own[number] for kind, own in reply.items()} for reply in replies]
        left_outs.append(_left_out(plan, of_run, setup.schema, least, spread))
    if any("counts" in reply for reply in replies):  # or else each site has looked by itself
        left_outs = list(_with_near_copies(request, federation, left_outs))
    return [
        replace(plan, run=replace(plan.run, task=replace(plan.run.task, left_out=left_out)))
        for plan, left_out in zip(plans, left_outs, strict=True)
    ]


def _ask(request: CountCells, federation: Federation) -> list[Arrays]:
    if request.setup.mask_keys and not federation.data_summary.simulated:
        return [ask_for_total(federation, request)]
    return federation.ask(request, everyone=True)


def _total(request: CountCells, federation: Federation) -> Array:
    sums = [reply[request.sums] for reply in _ask(request, federation) if request.sums in reply]
    return np.asarray(np.sum(sums, axis=0))


def _with_near_copies(
    request: CountCells, federation: Federation, left_outs: list[tuple[int, ...]]
) -> Iterator[tuple[int, ...]]:
    """Add to each run's inputs that are left out those that nearly follow from the others."""
    spans = _total(replace(request, sums="span"), federation)
    residuals = tuple(map(near_copies.residuals_of_suspects, spans, left_outs))
    totals = _total(replace(request, sums="products", residuals=residuals), federation)
    for run, products, left_out in zip(request.runs, totals, left_outs, strict=True):
        copies = near_copies.inputs_to_leave_out(products, request.least)
        if copies and not family_of(run.training.model).makes_predictions:
            names = listing((request.setup.schema.input_names[at] for at in copies), 100)
            raise InputError(
                f"These inputs follow from earlier columns for all but fewer than {request.least} "
                f"people, and sums would give those rows away: {names}. Leave out such a column "
                "with drop-columns, or join its rare values at every site."
            )
        yield tuple(sorted([*left_out, *copies]))


def _spreads(request: CountCells, federation: Federation) -> Sequence[Spread | None]:
    """Ask how each run's inputs are spread over the sites, if those want their own sums hidden.

    A refusal comes before the cells are counted, since one site's own cell tells if it has events.
    """
    data = federation.data_summary
    hides_sites = data.simulated or any(site.secure_sums for site in data.descriptions)
    if not (hides_sites and request.runs[0].pools_rows):
        return [None] * len(request.runs)
    spreads = [*map(Spread.from_rows, _total(replace(request, sums="spread"), federation))]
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
        f"{or_site}, or would give such sums away: {names}. A near copy of other inputs does that "
        "too. No row is changed, and the model is that of the other inputs. So the categories that "
        "a column leaves out share one weight." + advice
    )
