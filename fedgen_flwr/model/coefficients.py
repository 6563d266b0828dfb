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
from clients.protocol.data import Column
from fedgen_flwr.model.effects import effects_of
from fedgen_flwr.results.cards import ModelCard


class _Contrast(NamedTuple):
    """A row of the table: a column's `inputs` [width], which differ from its base by `units`.

    A number has its base at its `mean`.
    """

    name: str
    reference: str
    inputs: Array
    units: float = 1.0
    mean: float = 0.0


def coefficients(parameters: Array, card: ModelCard) -> pd.DataFrame:
    """Return a row for each input and the intercept; nothing unless it is a table's regression.

    A category's row is its difference from the `reference` one. The intercept is for a row with
    every reference category, and every number at 0.
    """
    if not card.family.makes_predictions:
        return effects_table(card).drop(columns=["verdict", "step", "unit"])
    if not card.family.has_coefficients or not card.schema.columns:
        return pd.DataFrame()
    contrasts, values = _weights(parameters, card)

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
    table = _with_intervals(table, effects["standard_error"], *card.findings["degrees"])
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


def _weights(parameters: Array, card: ModelCard) -> tuple[list[_Contrast], Array]:
    """Return the contrasts, and what each adds to the outputs for a unit. The intercept is last."""
    scaling = card.task.scaling
    placed = list(zip(card.schema.columns, card.schema.starts, strict=True))
    base = np.concatenate([_base(column, scaling.mean[start]) for column, start in placed])
    contrasts, rows = [], [base]
    for column, start in placed:
        for contrast in _contrasts(column, scaling.mean[start], scaling.deviation[start]):
            row = base.copy()
            row[start : start + column.width] = contrast.inputs
            contrasts.append(contrast)
            rows.append(row)
    learner = make_learner(card.task, card.training)
    outputs = learner.predict(parameters[None], encoder_of(learner, card.task)(np.array(rows)))[0]
    slopes = (outputs[1:] - outputs[0]) / [[contrast.units] for contrast in contrasts]
    intercept = outputs[0] - [contrast.mean for contrast in contrasts] @ slopes
    return contrasts, np.vstack([slopes, intercept])


def _base(column: Column, number: float) -> Array:
    """Return a column's inputs at its reference category or at a `number`, and not missing."""
    if column.kind == "category":
        return np.eye(column.width)[column.categories.index(column.reference)]
    return np.array([number, 0.0][: column.width])


def _contrasts(column: Column, mean: float, deviation: float) -> Iterator[_Contrast]:
    if column.kind == "category":
        reference = column.reference
        for category, inputs in zip(column.categories, np.eye(column.width), strict=False):
            yield _Contrast(f"{column.name} = {category}", reference, inputs)
    else:
        reference = "the mean"
        yield _Contrast(column.name, "", _base(column, mean + deviation), deviation, mean)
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
