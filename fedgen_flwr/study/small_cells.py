"""The server's side of the cell rule: which inputs each run's exact sums leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clients.learners.registry import family_of
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import (
    Counts,
    Spread,
    inputs_to_leave_out,
    refuse_leaving_out,
    refuse_singling_out,
)
from clients.protocol.data import Schema
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.messages import Setup
from clients.protocol.near_copies import near_copies_to_leave_out, residuals_of_suspects
from clients.protocol.run import RowSet
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.cell_counts import CellCounts
from strategies.delivery import ask_before_training
from strategies.federation import Federation
from strategies.schedule import Plan


def without_small_cells(plans: Sequence[Plan], setup: Setup, federation: Federation) -> list[Plan]:
    """Count the cells of the rows that these runs sum, and return the runs with `Task.left_out`."""
    data = federation.data_summary
    schema, least = setup.schema, data.min_count
    members = [(plan.run, dict(zip(plan.clients, plan.rows, strict=True))) for plan in plans]

    def ask(step: str, given: Sequence[Arrays] = ()) -> list[Arrays]:
        """Return each run's total."""
        cells = measuring(CellCounts, RowSet.TRAINED, model="none", step=step, least=least)
        return ask_before_training(federation, setup, cells, members, given)

    # A refusal comes before the counts, since one site's own cell tells whether it has events.
    spreads: list[Spread | None] = [None] * len(plans)
    hides_sites = data.simulated or any(site.secure_sums for site in data.descriptions)
    if hides_sites and plans[0].run.pools_rows:
        for at, total in enumerate(ask("spread")):
            spreads[at] = spread = Spread.from_rows(total["spread"])
            if plans[at].run.task.has_sites:
                refuse_singling_out(spread, schema)
    totals = ask("counts")
    left_outs = [_left_out(*own, schema, least) for own in zip(plans, totals, spreads, strict=True)]

    if all("counts" in total for total in totals):  # or else each site has looked by itself
        given = [
            {"residuals": residuals_of_suspects(total["span"], left_out)}
            for total, left_out in zip(ask("span"), left_outs, strict=True)
        ]
        for plan, total, left_out in zip(plans, ask("products", given), left_outs, strict=True):
            left_out += _near_copies(plan, total["products"], schema, least)
    return [
        plan.with_run(task=replace(plan.run.task, left_out=tuple(sorted(left_out))))
        for plan, left_out in zip(plans, left_outs, strict=True)
    ]


def _left_out(
    plan: Plan, total: Arrays, spread: Spread | None, schema: Schema, least: int
) -> list[int]:
    """Return the inputs that lone sites leave out, and those that the total counts rule out."""
    left_out = set(np.flatnonzero(total.get("left out", ())).tolist())
    if "counts" in total:
        counts = Counts(*total["counts"])
        if family_of(plan.run.training.model).makes_predictions:
            left_out.update(inputs_to_leave_out(counts, schema, least, spread))
        else:
            refuse_leaving_out(counts, schema, least, within_sites=plan.run.task.has_sites)
    return sorted(left_out)


def _near_copies(plan: Plan, products: Array, schema: Schema, least: int) -> list[int]:
    copies = near_copies_to_leave_out(products, least)
    if copies and not family_of(plan.run.training.model).makes_predictions:
        names = listing((schema.input_names[at] for at in copies), 100)
        raise InputError(
            f"These inputs follow from earlier columns for all but fewer than {least} "
            f"people, and sums would give those rows away: {names}. Leave out such a column "
            "with drop-columns, or join its rare values at every site."
        )
    return copies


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
