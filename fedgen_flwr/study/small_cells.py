"""The server's side of the cell rule: which inputs each run's exact sums leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clients.learners.registry import family_of
from clients.protocol import cells
from clients.protocol.errors import Note, listing, warning
from clients.protocol.messages import CountCells, Setup
from clients.protocol.specs import Array, Arrays, Schema
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.secure_sums import ask_for_total


def without_small_cells(plans: Sequence[Plan], setup: Setup, federation: Federation) -> list[Plan]:
    """Count the cells of the rows that these runs sum, and return the runs with `Task.left_out`."""
    members = tuple(tuple(zip(plan.clients, plan.rows, strict=True)) for plan in plans)
    least = federation.data_summary.min_count
    request = CountCells(setup, tuple(plan.run for plan in plans), members, least)
    if setup.mask_keys and not federation.data_summary.simulated:
        replies = [ask_for_total(federation, request)]
    else:
        replies = federation.ask(request, everyone=True)
    data, ruled = federation.data_summary, []
    hides_sites = data.simulated or any(site.secure_sums for site in data.descriptions)
    for number, plan in enumerate(plans):
        of_run = [{kind: own[number] for kind, own in reply.items()} for reply in replies]
        varies_at = None
        if hides_sites and plan.run.pools_rows:
            varies_at = np.sum([reply["varies at"] for reply in of_run], axis=0)
        left_out = _left_out(plan, of_run, setup.schema, least, varies_at)
        task = replace(plan.run.task, left_out=left_out)
        ruled.append(replace(plan, run=replace(plan.run, task=task)))
    return ruled


def _left_out(
    plan: Plan, replies: list[Arrays], schema: Schema, least: int, varies_at: Array | None
) -> tuple[int, ...]:
    left_out = set[int]()
    for reply in replies:
        left_out.update(np.flatnonzero(reply.get("left out", ())).tolist())
    if counted := [reply["counts"] for reply in replies if "counts" in reply]:
        counts = cells.Counts(*np.sum(counted, axis=0))
        if family_of(plan.run.training.model).makes_predictions:
            left_out.update(cells.inputs_to_leave_out(counts, schema, least, varies_at))
        else:
            has_sites = plan.run.task.has_sites
            cells.refuse_leaving_out(counts, schema, least, varies_at, within_sites=has_sites)
    return tuple(sorted(left_out))


def notes_on(plans: Sequence[Plan], schema: Schema, least: int) -> Iterator[Note]:
    """Name the inputs that the runs leave out."""
    if not (inputs := sorted({at for plan in plans for at in plan.run.task.left_out})):
        return
    names = f"{len(inputs)} of them"
    if schema.columns:
        names = listing((schema.input_names[at] for at in inputs), 100)
    runs = sum(bool(plan.run.task.left_out) for plan in plans)
    where = "" if runs == len(plans) else f" in {runs} of the {len(plans)} runs"
    or_site = " or a single site" if plans[0].run.pools_rows else ""
    yield warning(
        f"inputs are left out{where}, because their sums would be about fewer than {least} people"
        f"{or_site}, or would give such sums away: {names}. No row is changed, and the model is "
        "that of the other inputs. So the categories that a column leaves out share one weight."
    )
