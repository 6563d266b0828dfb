"""The estimates of `model=effects`, in the units and under the names of the table's columns."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from clients.learners.effects import Term, terms_of
from fedgen_flwr.algorithms.within_sites import Verdict
from fedgen_flwr.results.cards import ModelCard

_LARGEST_LOG_ODDS = 4
"""A step is shortened until its odds ratio is below about 50."""


class Effect(NamedTuple):
    """A row of the table. A reference category has the coefficient 0, and no standard error.

    Attributes:
        step: A round number of a column's units that is near its deviation; 1 for a category.
    """

    input: str
    reference: str
    coefficient: float = 0.0
    standard_error: float = 0.0
    verdict: Verdict = Verdict.ESTIMATED
    step: float = 1.0
    unit: str = ""


def effects_of(card: ModelCard) -> pd.DataFrame:
    """Return the fields of `Effect` for each number and category."""
    columns, found = card.schema.columns, card.findings
    places = {term: at for at, term in enumerate(terms_of(columns))}

    def estimated(name: str, reference: str, at: int, scale: float = 1.0) -> Effect:
        if verdict := Verdict(int(found["verdicts"][at])):
            return Effect(name, reference, math.nan, verdict=verdict)
        factor = (1 if card.schema.classes else card.task.label_scaling.deviation[0]) / scale
        slope, error = found["slopes"][at], found["standard_errors"][at]
        step = 1.0 if reference else _round_step(scale * found["deviations"][at])
        while card.schema.classes and step > 1 and abs(factor * slope * step) > _LARGEST_LOG_ODDS:
            step /= 10
        return Effect(name, reference, factor * slope, factor * error, step=step)

    effects = []
    for column, start in zip(columns, card.schema.starts, strict=True):
        if not column.categories:
            deviation = card.task.scaling.deviation[start]
            effect = estimated(column.name, "", places[Term(column)], deviation)
            effects.append(effect._replace(unit=column.unit))
        for category in column.categories:
            name = f"{column.name} = {category}"
            if category == column.reference:
                effects.append(Effect(name, column.reference))
            else:
                effects.append(estimated(name, column.reference, places[Term(column, category)]))
    return pd.DataFrame(effects)


def gaps_by_column(card: ModelCard) -> dict[str, int]:
    """Return how many rows lack each column that some do, the most first."""
    counts = zip(terms_of(card.schema.columns), card.findings["gaps"], strict=False)
    gaps = {term.column.name: int(count) for term, count in counts if count}
    return dict(sorted(gaps.items(), key=lambda pair: -pair[1]))


def _round_step(deviation: float) -> float:
    """Return the nearest power of ten. A rare 1 among 0s has a small deviation, and the step 1."""
    return 1.0 if 0.03 < deviation < 1 else 10.0 ** round(np.log10(deviation))
