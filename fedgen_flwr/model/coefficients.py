"""A linear model's coefficients, in the units and under the names of its table's columns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from clients.learners.registry import encoder_of, make_learner
from clients.learners.trees.forest import features_of, importances
from clients.learners.trees.learner import BoostedTrees
from clients.protocol.arrays import Array
from clients.protocol.data import Column, Schema
from fedgen_flwr.model.effects import effects_of
from fedgen_flwr.results.cards import ModelCard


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
    if not card.family.makes_predictions:
        return effects_table(card).drop(columns=["verdict", "step", "unit"])
    if not card.family.has_coefficients or not card.schema.columns:
        return pd.DataFrame()
    learner = make_learner(card.task, card.training)
    contrasts, rows, combinations = _design(card)
    outputs = learner.predict(parameters[None], encoder_of(learner, card.task)(rows))[0]
    values = _combined(combinations, outputs)

    table = pd.DataFrame({"input": [*(contrast.name for contrast in contrasts), "(intercept)"]})
    if len(classes := card.schema.classes) > 2:
        table = table.join(pd.DataFrame(values, columns=[f"class {name}" for name in classes]))
    else:
        table["coefficient"] = values[:, -1]
    if len(classes) == 2:
        table["odds_ratio"] = np.exp(values[:, -1].clip(-700, 700))
    table["reference"] = [*(contrast.reference for contrast in contrasts), ""]
    if "standard_errors" in card.findings:  # from a model of format 3
        return _with_intervals(table, card.findings["standard_errors"], *card.findings["degrees"])
    left_out = [card.schema.input_names[at] for at in card.task.left_out]
    # A category that is left out still differs from a reference that is not.
    is_idle = table["input"].isin(left_out) & ~values.any(axis=1)
    return table[~is_idle].reset_index(drop=True)


def effects_table(card: ModelCard) -> pd.DataFrame:
    """Return the coefficients of `model=effects`, and each one's `verdict`, `step` and `unit`."""
    effects = effects_of(card)
    table = effects[["input", "coefficient", "reference"]]
    if card.schema.classes:
        table.insert(2, "odds_ratio", _odds(table["coefficient"]))
    table = _with_intervals(table, list(effects["standard_error"]), *card.findings["degrees"])
    return table.join(effects[["verdict", "step", "unit"]])


def _with_intervals(table: pd.DataFrame, errors: Sequence[float], degrees: float) -> pd.DataFrame:
    """Add 95% intervals and p-values to a table of coefficients.

    A standard error of 0 means that there is none, and 0 `degrees` the normal distribution.
    """
    value, error = table["coefficient"], np.where(errors, errors, np.nan)
    reach = special.stdtrit(degrees or np.inf, 0.975) * error
    table = table.assign(
        standard_error=error, coefficient_low=value - reach, coefficient_high=value + reach
    )
    if "odds_ratio" in table:
        for end in ("low", "high"):
            table[f"odds_ratio_{end}"] = _odds(table[f"coefficient_{end}"])
    return table.assign(p_value=2 * special.stdtr(degrees or np.inf, -np.abs(value / error)))


@np.errstate(over="ignore")
def _odds(log_odds: "pd.Series[float]") -> Array:
    return np.exp(log_odds.to_numpy())


def _design(card: ModelCard) -> tuple[list[_Contrast], Array, Array]:
    """Return the contrasts, some raw rows, and how each coefficient combines their outputs."""
    columns, places = card.schema.columns, _places(card.schema)
    mean, deviation = np.array([card.task.scaling.mean, card.task.scaling.deviation])
    base = np.concatenate([_base(c, mean[own]) for c, own in zip(columns, places, strict=True)])
    contrasts, rows, distances = [], [base], []
    for column, own in zip(columns, places, strict=True):
        for contrast in _contrasts(column, base[own], deviation[own]):
            contrasts.append(contrast)
            rows.append(np.concatenate([base[: own.start], contrast.inputs, base[own.stop :]]))
            distances.append(0.0 if contrast.reference else base[own.start])
    each = np.eye(len(rows))
    slopes = (each[1:] - each[0]) / np.array([[contrast.units] for contrast in contrasts])
    return contrasts, np.array(rows), np.vstack([slopes, each[0] - np.array(distances) @ slopes])


def _combined(combinations: Array, by_row: Array) -> Array:
    """Take each row from the first, so that a reference category comes to exactly 0."""
    combined: Array = combinations @ (by_row - by_row[0])
    combined[-1] += by_row[0]
    return combined


def _places(schema: Schema) -> list[slice]:
    edges = np.cumsum([0, *(column.width for column in schema.columns)]).tolist()
    return list(map(slice, edges, edges[1:]))


def _base(column: Column, mean: Array) -> Array:
    """Return a column's inputs at its reference category or its mean, and not missing."""
    if column.kind == "category":
        return np.eye(column.width)[column.categories.index(column.reference)]
    return np.array([mean[0], 0.0][: column.width])


def _contrasts(column: Column, base: Array, deviation: Array) -> Iterator[_Contrast]:
    unit_vectors = np.eye(column.width)
    if column.kind == "category":
        reference = column.reference
        for category, inputs in zip(column.categories, unit_vectors, strict=False):
            yield _Contrast(f"{column.name} = {category}", reference, inputs)
    else:
        reference = "the mean"
        yield _Contrast(column.name, "", base + deviation[0] * unit_vectors[0], deviation[0])
    if column.marks_gaps:
        gap = np.append(np.full(column.value_width, np.nan), 1)
        yield _Contrast(f"{column.name} is missing", reference, gap)


def importance(parameters: Array, card: ModelCard) -> pd.DataFrame:
    """Return each column's share of the gain of all splits; nothing unless the model is trees."""
    if card.family is not BoostedTrees.family:
        return pd.DataFrame()
    learner = make_learner(card.task, card.training)
    assert isinstance(learner, BoostedTrees)
    starts = [feature.start for feature in features_of(card.task)]
    gains = importances(learner.trees(parameters), len(starts))
    names = np.repeat([c.name for c in card.schema.columns], [c.width for c in card.schema.columns])
    shares = pd.Series(gains / (gains.sum() or 1)).groupby(names[starts]).sum()
    return shares.sort_values(ascending=False).rename_axis("column").reset_index(name="importance")
