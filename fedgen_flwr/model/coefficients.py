"""A linear model's coefficients, in the units and under the names of its table's columns."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from clients.learners.registry import encoder_of, make_learner
from clients.protocol.specs import Array, Arrays, Column, Schema
from fedgen_flwr.results.cards import ModelCard

_USUAL_REFERENCES = (
    "no", "none", "false", "0", "n", "never", "absent", "negative", "normal", "placebo", "control",
)  # fmt: skip
_UNSETTLED = 0.5
_FLAT = 1e-10
_LEAST_PART = 0.01
"""A column is part of a flat direction from this share of its length."""
_HUGE = 15
"""Beyond these log odds the loss is too flat for a step to show anything."""


class _Contrast(NamedTuple):
    """A row of the table: a column's inputs [width] that differ from its base by `units`."""

    name: str
    reference: str
    inputs: Array
    units: float = 1.0


def coefficients(parameters: Array, card: ModelCard) -> pd.DataFrame:
    """Return a row for each input and the intercept; nothing unless it is a table's regression.

    A category's row is its difference from the `reference` one. The intercept is for a row with
    every reference category, and every number at 0.
    """
    if not card.family.has_coefficients or not card.schema.columns:
        return pd.DataFrame()
    columns, places = card.schema.columns, _places(card.schema)
    mean, deviation = np.array([card.task.scaling.mean, card.task.scaling.deviation])
    base = np.concatenate([_base(c, mean[own]) for c, own in zip(columns, places, strict=True)])
    contrasts, rows, distances = [], [base], []
    for column, own in zip(columns, places, strict=True):
        for contrast in _contrasts(column, base[own], deviation[own]):
            contrasts.append(contrast)
            rows.append(np.concatenate([base[: own.start], contrast.inputs, base[own.stop :]]))
            distances.append(0.0 if contrast.reference else base[own.start])

    learner = make_learner(card.task, card.training)
    outputs = learner.predict(parameters[None], encoder_of(learner, card.task)(np.array(rows)))[0]
    slopes = (outputs[1:] - outputs[0]) / np.array([[contrast.units] for contrast in contrasts])
    values = np.vstack([slopes, outputs[0] - np.array(distances) @ slopes])

    table = pd.DataFrame({"input": [*(contrast.name for contrast in contrasts), "(intercept)"]})
    if len(classes := card.schema.classes) > 2:
        table = table.join(pd.DataFrame(values, columns=[f"class {name}" for name in classes]))
    else:
        table["coefficient"] = values[:, -1]
    if len(classes) == 2:
        table["odds_ratio"] = np.exp(values[:, -1].clip(-700, 700))
    return table.assign(reference=[*(contrast.reference for contrast in contrasts), ""])


def _places(schema: Schema) -> list[slice]:
    edges = np.cumsum([0, *(column.width for column in schema.columns)]).tolist()
    return list(map(slice, edges, edges[1:]))


def _reference(column: Column) -> str:
    """Return a category that means 'none', and otherwise the first, as R takes it."""
    return next((w for w in _USUAL_REFERENCES if w in column.categories), column.categories[0])


def _base(column: Column, mean: Array) -> Array:
    """Return a column's inputs at its reference category or its mean, and not missing."""
    if column.kind == "category":
        return np.eye(column.width)[column.categories.index(_reference(column))]
    return np.array([mean[0], 0.0][: column.width])


def _contrasts(column: Column, base: Array, deviation: Array) -> Iterator[_Contrast]:
    unit_vectors = np.eye(column.width)
    if column.kind == "category":
        reference = _reference(column)
        for category, inputs in zip(column.categories, unit_vectors, strict=False):
            yield _Contrast(f"{column.name} = {category}", reference, inputs)
    else:
        reference = "the mean"
        yield _Contrast(column.name, "", base + deviation[0] * unit_vectors[0], deviation[0])
    if column.marks_gaps:
        gap = np.append(np.full(column.value_width, np.nan), 1)
        yield _Contrast(f"{column.name} is missing", reference, gap)


def unsettled_columns(parameters: Array, state: Arrays, schema: Schema) -> tuple[str, ...]:
    """Name the columns whose coefficients the data leave open, given an exact solver's state.

    They lie in a direction in which the loss is flat, or Newton's method without the penalty would
    still move them far. Under separation it moves them by about 1 in every round.
    """
    if "curvature" not in state or not schema.columns or len(schema.classes) > 2:
        return ()
    curvatures, directions = np.linalg.eigh(state["curvature"])
    is_flat = curvatures <= _FLAT * curvatures.max()
    moves = [*(_UNSETTLED / _LEAST_PART * directions[:, is_flat].T)]
    if "slope" in state:
        bent = directions[:, ~is_flat]
        moves.append(bent @ (state["slope"] @ bent / curvatures[~is_flat]))
        moves.append(parameters * (np.abs(parameters) > _HUGE))
    found = []
    for column, own in zip(schema.columns, _places(schema), strict=True):
        values, gaps = np.split(
            np.reshape(moves, (-1, len(parameters)))[:, own], [column.value_width], 1
        )
        # Adding one number to all of a column's categories changes no contrast.
        if ((np.ptp(values, axis=1) if column.categories else np.abs(values)) > _UNSETTLED).any():
            found.append(column.name)
        elif (np.abs(gaps) > _UNSETTLED).any():
            found.append(f"{column.name} is missing")
    return tuple(found)
