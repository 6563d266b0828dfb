"""A saved model, applied to new rows."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags

from clients.data import new_rows
from clients.data.arrays import array_names
from clients.data.cells import word_for
from clients.data.dataset import Labels
from clients.data.files import frame_sheet
from clients.data.new_rows import NewRows
from clients.data.pool import class_groups
from clients.learners.base import class_margins
from clients.learners.registry import encoder_of, make_learner
from clients.protocol.errors import InputError, RunError, listing
from clients.protocol.specs import Array
from fedgen_flwr.analysis.statistics import estimate
from fedgen_flwr.results.models import SavedModel

_BLOCK_ROWS = 1024


class Estimator(BaseEstimator):  # type: ignore[misc]
    """A federation's model with the methods of a fitted scikit-learn estimator.

    Rows may be a DataFrame with the model's columns, or an array in the form that the study was
    given. They are scaled and filled in as the training rows were.
    """

    def __init__(self, model: SavedModel) -> None:
        self.model = model

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.model.card.schema.classes:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def fit(self, X: object, y: object = None) -> "Estimator":
        """Do nothing, like scikit-learn's `FrozenEstimator`: the federation has fitted it."""
        return self

    @property
    def classes_(self) -> Array:
        """The classes, as numbers or booleans if they all are."""
        names = pd.Series(self.model.card.schema.classes)
        if set(names.str.lower()) == {"false", "true"}:
            return names.str.lower().eq("true").to_numpy()
        numbers = pd.to_numeric(names, errors="coerce")
        return (names if numbers.isna().any() else numbers).to_numpy()

    def decision_function(self, X: Any) -> Array:
        """Return a score for each class; for two, how far the second is ahead."""
        outputs = self.outputs(self._rows(X))
        return outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else outputs

    def predict(self, X: Any) -> Array:
        """Return each row's class, or its number."""
        return self.decide(self.outputs(self._rows(X)))

    def score(self, X: Any, y: Any) -> float:
        """Return the accuracy, or for a regression R²."""
        card = self.model.card
        if not card.schema.classes:
            return float(r2_score(y, self.predict(X)))
        classes = card.schema.classes
        groups = class_groups(card.data.classes, classes, partial=True)
        numbers = {label.casefold(): classes.index(name) for label, name in groups.items()}
        labels = [word_for(label).casefold() for label in np.asarray(y).tolist()]
        if strange := sorted(set(labels) - numbers.keys()):
            raise InputError(
                f"y has the labels {listing(strange)}. The model's are {listing(groups)}."
            )
        predicted = self.outputs(self._rows(X)).argmax(axis=1)
        return float(np.mean(predicted == [numbers[label] for label in labels]))

    def decide(self, outputs: Array) -> Array:
        """Turn `outputs` into predictions."""
        return (
            self.classes_[outputs.argmax(axis=1)]
            if self.model.card.schema.classes
            else outputs[:, 0]
        )

    def outputs(self, x: Array) -> Array:
        """Return the learner's [rows, outputs] for raw rows."""
        card = self.model.card
        learner = make_learner(card.task, replace(card.training, device="auto", trainer="plain"))
        encode, models = encoder_of(learner, card.task), self.model.parameters[None]
        blocks = np.split(x, range(_BLOCK_ROWS, len(x), _BLOCK_ROWS))
        outputs = np.concatenate([learner.predict(models, encode(block))[0] for block in blocks])
        if (broken := np.isnan(outputs).any(axis=1)).any():
            raise RunError(
                f"The model predicts NaN for {broken.sum():,} of {len(x):,} rows, first for row "
                f"{broken.argmax() + 1}. Check those rows for extreme values."
            )
        return outputs

    def _rows(self, X: Any) -> Array:
        card = self.model.card
        if not card.schema.columns:
            return new_rows.fit_images(np.asarray(X), card.task)
        names = [column.name for column in card.schema.columns]
        if not isinstance(X, pd.DataFrame):
            if np.shape(X)[1:] != (len(names),) or names != array_names(len(names)):
                raise InputError(f"Give a DataFrame with the columns {listing(names, 20)}.")
            X = pd.DataFrame(X, columns=names)
        sheet = frame_sheet(X, "the DataFrame")
        rows = new_rows.read_sheet(sheet, card.data, card.schema, labelled=False, keep_empty=True)
        for note in rows.notes:
            logging.getLogger("fedgen").warning(note)
        return rows.x


def _read(model: SavedModel, path: Path, *, labelled: bool) -> NewRows:
    card = model.card
    schema = replace(card.schema, shape=card.task.shape)
    rows = new_rows.read_file(path, card.data, schema, labelled=labelled)
    return rows if schema.columns else replace(rows, x=new_rows.fit_images(rows.x, card.task))


def predict_file(model: SavedModel, path: Path) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return a prediction for each row of a file, with its line or number; and notes."""
    rows, estimator = _read(model, path, labelled=False), Estimator(model)
    outputs = estimator.outputs(rows.x)
    table = pd.DataFrame({"row": rows.numbers, "prediction": estimator.decide(outputs)})
    if outputs.shape[1] == 2:
        table["score"] = outputs[:, 1] - outputs[:, 0]
    return table, rows.notes


def exact_interval(errors: float, rows: int) -> tuple[float, float]:
    """Return the two-sided 95% Clopper-Pearson interval."""
    low = special.betaincinv(errors, rows - errors + 1, 0.025) if errors else 0.0
    high = special.betainccinv(errors + 1, rows - errors, 0.025) if errors < rows else 1.0
    return float(low), float(high)


def rows_for_width(risk: float, width: float) -> int:
    """Return how many rows make the exact interval at this risk no wider than `width`."""
    low, high = 0, 1 << 40
    while high - low > 1:
        middle = (low + high) // 2
        ends = exact_interval(risk * middle, middle)
        low, high = (low, middle) if ends[1] - ends[0] <= width else (middle, high)
    return high


def evaluate_file(model: SavedModel, path: Path, width: float | None = None) -> dict[str, Any]:
    """Score a model on a file's rows, and say how many rows an interval of `width` needs."""
    if width is not None and not 1e-5 <= width < np.inf:
        raise InputError(f"A width of {width} is not allowed. Give a number from 0.00001.")
    card, rows = model.card, _read(model, path, labelled=True)
    outputs, notes = Estimator(model).outputs(rows.x), list(rows.notes)
    if path.resolve().is_relative_to(Path(card.data.dataset).resolve()):
        notes.append(
            "Warning: this file is among the study's data. If the model was trained on rows of it, "
            "the interval does not hold."
        )
    if not isinstance(rows.y, Labels):
        found = estimate((outputs[:, 0] - rows.y) ** 2)
        width = width or (found.high - found.low) / 2
        needed = (
            np.ceil(found.trials * ((found.high - found.low) / width) ** 2)
            if width > 0
            else found.trials
        )
        figures = {"risk": found.mean, "low": found.low, "high": found.high, "exact": False}
        return {
            "rows": found.trials,
            **figures,
            "width": width,
            "rows_needed": int(needed),
            "notes": notes,
        }

    classes = card.schema.classes
    groups = class_groups(card.data.classes, classes, partial=True)
    y = np.array([classes.index(groups[n]) if n in groups else -1 for n in rows.y.names])[
        rows.y.codes
    ]
    if strange := [name for name in rows.y.names if name not in groups]:
        if card.data.classes == "all" or (y < 0).all():
            raise InputError(
                f"{path.name} has the labels {listing(strange)}. Code them as the model's: "
                f"{listing(classes)}."
            )
        notes.append(f"{(y < 0).sum():,} rows of other classes ({listing(strange)}) were left out.")
    outputs, y = outputs[y >= 0], y[y >= 0]
    wrong = ~(class_margins(outputs[None], y)[0] > 0)
    low, high = exact_interval(int(wrong.sum()), len(y))
    width = width or (high - low) / 2
    figures = {"risk": float(wrong.mean()), "low": low, "high": high, "exact": True}
    figures["commonest_class_risk"] = float(1 - np.bincount(y).max() / len(y))
    for name, label in (("sensitivity", 1), ("specificity", 0)) if len(classes) == 2 else ():
        figures[name] = float(1 - wrong[y == label].mean()) if (y == label).any() else np.nan
    return {
        "rows": len(y),
        **figures,
        "width": width,
        "rows_needed": rows_for_width(wrong.mean(), width),
        "notes": notes,
    }
