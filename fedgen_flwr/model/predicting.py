"""A saved model's predictions. Nothing here needs scikit-learn, which is slow to import."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import special

from clients.data.images import in_blocks
from clients.data.read import new_rows
from clients.data.read.new_rows import NewRows
from clients.learners.base import Learner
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

    def _learner(self) -> Learner:
        return self.model.learner("auto")

    def gives_probabilities(self) -> bool:
        """Whether the model was trained to give them, as `logistic` and networks are."""
        return self._learner().gives_log_odds

    def outputs(self, x: Array) -> Array:
        """Return the learner's [rows, outputs] for raw rows."""
        card, learner = self.model.card, self._learner()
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
        table["unusual_inputs"] = unusual = unusual_inputs(card, rows.x)
        notes += unusual_notes(unusual, rows.numbers)
    if rows.others is not None:
        clashes = {name: f"{name}_given" for name in table}
        table = table.join(_as_text(rows.others).rename(columns=clashes))
    return table, notes


def _as_text(cells: pa.Table) -> pd.DataFrame:
    """Keep an identifier as it was written, with its leading zeros and all its digits."""
    columns = (column.cast(pa.string()).fill_null("").to_pylist() for column in cells.columns)
    return pd.DataFrame(dict(zip(cells.column_names, columns, strict=True)))


DEVIATIONS = 8
"""A model stores each column's mean and deviation, and not its range, which would be two rows'."""


def unusual_inputs(card: ModelCard, x: Array) -> list[str]:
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


def unusual_notes(inputs: list[str], numbers: Array) -> tuple[str, ...]:
    """Warn of unusual rows, given what `unusual_inputs` returned and each row's number."""
    rows = [f"row {n} ({names})" for n, names in zip(numbers, inputs, strict=True) if names]
    if not rows:
        return ()
    return (
        f"Warning: {len(rows):,} of {len(inputs):,} rows have a value more than {DEVIATIONS} "
        f"standard deviations from the mean of the rows that scaled the model: {listing(rows, 5)}. "
        "Check them for a typo, another unit or a total.",
    )
