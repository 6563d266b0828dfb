"""A saved model's predictions. Nothing here needs scikit-learn, which is slow to import."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from clients.data.images import in_blocks
from clients.data.read import new_rows
from clients.data.read.new_rows import NewRows
from clients.learners.registry import encoder_of
from clients.protocol.arrays import Array
from clients.protocol.errors import RunError, listing
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.results.cards import ModelCard

_BLOCK_ROWS = 1024


class Predictor:
    """Turns raw rows into a model's outputs, and those into classes or numbers."""

    def __init__(self, model: SavedModel) -> None:
        self.model = model

    @property
    def classes_(self) -> Array:
        """The classes, as numbers or booleans if they all are.

        They are sorted, as scikit-learn's scorers expect, unless the key `classes` named them.
        """
        card = self.model.card
        names = pd.Series([card.schema.classes[at] for at in card.listed_order])
        if set(names.str.lower()) == {"false", "true"}:
            return names.str.lower().eq("true").to_numpy()
        numbers = pd.to_numeric(names, errors="coerce")
        return (names if numbers.isna().any() else numbers).to_numpy()

    def gives_probabilities(self) -> bool:
        """Whether the model was trained to give them, as `logistic` and networks are."""
        return self.model.learner("auto").gives_log_odds

    def outputs(self, x: Array) -> Array:
        """Return the learner's [rows, outputs] for raw rows."""
        card, learner = self.model.card, self.model.learner("auto")
        encode, models = encoder_of(learner, card.task), self.model.parameters[None]
        blocks = in_blocks(x, _BLOCK_ROWS)
        outputs = np.concatenate([learner.predict(models, encode(block))[0] for block in blocks])
        if (broken := np.isnan(outputs).any(axis=1)).any():
            raise RunError(
                f"The model predicts NaN for {broken.sum():,} of {len(x):,} rows, first for row "
                f"{broken.argmax() + 1}. Check those rows for extreme values."
            )
        return outputs

    def decide(self, outputs: Array) -> Array:
        """Turn `outputs` into predictions."""
        if not self.model.card.schema.classes:
            return outputs[:, 0]
        by_number: Array = self.classes_[np.argsort(self.model.card.listed_order)]
        return by_number[outputs.argmax(axis=1)]


def read_rows(model: SavedModel, path: Path, *, labelled: bool) -> NewRows:
    """Read a file in the terms of a model."""
    model.require_predictions()
    card = model.card
    schema = replace(card.schema, shape=card.task.shape)
    rows = new_rows.read_file(path, card.data, schema, labelled=labelled)
    if schema.columns:
        return rows
    return replace(rows, x=new_rows.fit_images(rows.x, card.task, card.data))


def predict_file(model: SavedModel, path: Path) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return a prediction for each row of a file, with its line or number; and notes."""
    card, rows, predictor = model.card, read_rows(model, path, labelled=False), Predictor(model)
    outputs, notes = predictor.outputs(rows.x), rows.notes
    table = pd.DataFrame({"row": rows.numbers, "prediction": predictor.decide(outputs)})
    if outputs.shape[1] == 2:
        table["score"] = outputs[:, 1] - outputs[:, 0]
        notes += (f"The score is higher for the positive class, {card.schema.classes[1]!r}.",)
    if card.threshold is not None:
        table["flagged"] = table["score"] >= card.threshold
    if predictor.gives_probabilities():
        probabilities = special.softmax(outputs.astype(float), axis=1)
        names = {at: f"probability_{card.schema.classes[at]}" for at in card.listed_order}
        table = table.join(pd.DataFrame(probabilities[:, [*names]], columns=[*names.values()]))
    if card.schema.columns:
        table["unusual_inputs"] = _unusual_inputs(card, rows.x)
    # As text, an identifier keeps its leading zeros and all its digits.
    given = {
        header: cells.cast("string").fill_null("").to_pylist()
        for header, cells in rows.others.items()
    }
    carried = pd.DataFrame(given).rename(columns={name: f"{name}_given" for name in table})
    return table.join(carried), notes + unusual_notes(card, rows)


DEVIATIONS = 8
"""A model stores each column's mean and deviation, and not its range, which would be two rows'."""


def _unusual_inputs(card: ModelCard, x: Array) -> list[str]:
    """Name, for each row of a table's inputs `x`, its numbers that are far from their mean."""
    columns, scaling = card.schema.columns, card.task.scaling
    found = [""] * len(x)
    for column, at in zip(columns, card.schema.starts, strict=True):
        if column.kind != "number":
            continue
        is_far = np.abs(x[:, at] - scaling.mean[at]) > DEVIATIONS * scaling.deviation[at]
        if 0 <= scaling.mean[at] <= 1:  # a rare 1 among zeros is nothing unusual
            is_far &= ~np.isin(x[:, at], (0, 1))
        for row in np.flatnonzero(is_far):
            found[row] = f"{found[row]} {column.name}".lstrip()
    return found


def unusual_notes(card: ModelCard, rows: NewRows) -> tuple[str, ...]:
    """Warn of a table's rows that have a number far from its mean."""
    inputs = zip(rows.numbers, _unusual_inputs(card, rows.x), strict=True)
    unusual = [f"row {number} ({names})" for number, names in inputs if names]
    if not unusual:
        return ()
    return (
        f"Warning: {len(unusual):,} of {len(rows.x):,} rows have a value more than {DEVIATIONS} "
        f"standard deviations from the mean of the rows that scaled the model: "
        f"{listing(unusual, 5)}. Check them for a typo, another unit or a total.",
    )
