"""A tuned grid that is widened: what its stored runs must now say of their further rivals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.results.folder import Folder

_FROM_OTHER_ROWS = ("holdout", "new-client-mean", "new-client-quantile")
"""The bounds whose rows play no part in the pick."""


def allow_for_new_rivals(folder: Folder, entries: Sequence[Entry]) -> None:
    """Amend each stored part whose candidates now have more rivals. Their figures stay.

    No place then has a pick until all its candidates have ended.
    """
    by_number = {entry.number: entry for entry in entries}
    for path, part in folder.stored_parts():
        stored = part.tables["candidates"]
        counts = stored["run"].map(lambda number: len(by_number[number].candidates))
        growth = (counts / stored["candidates"]).set_axis(stored["run"])
        if (growth == 1).all():
            continue
        tables = part.tables | {"candidates": stored.assign(candidates=counts)}
        if "certificates" in tables:
            delta = entries[0].config.delta
            tables["certificates"] = _widened(tables["certificates"], growth, tables["runs"], delta)
        cards = (
            replace(card, picked_from=round(card.picked_from * growth[number]))
            for number, card in zip(part.modelled, part.cards, strict=True)
        )
        folder.write_part(path, replace(part, tables=tables, cards=tuple(cards)))


def _widened(
    bounds: pd.DataFrame, growth: "pd.Series[float]", runs: pd.DataFrame, delta: float
) -> pd.DataFrame:
    """Give each bound from the training rows the smaller share of delta that it now has."""
    cost = np.log(bounds["run"].map(growth)).mask(bounds["name"].isin(_FROM_OTHER_ROWS), 0)
    bounds = bounds.assign(complexity=bounds["complexity"] + cost)
    bounds["value"], figures = values(bounds, delta), runs.set_index("run")
    guesses = [
        figures.loc[row["run"]].get(About.in_row(row).guess_column, 1)
        for row in bounds.to_dict("records")
    ]
    return bounds.assign(vacuous=bounds["value"] >= guesses)
