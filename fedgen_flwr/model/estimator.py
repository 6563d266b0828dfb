"""A saved model, applied to new rows."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if

from clients.data.read import new_rows
from clients.data.read.arrays import array_names
from clients.data.read.cells import word_for
from clients.data.read.sheets import frame_sheet
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError, listing
from fedgen_flwr.model.predicting import Predictor, unusual_notes


class Estimator(Predictor, BaseEstimator):  # type: ignore[misc]
    """A federation's model with the methods of a fitted scikit-learn estimator.

    Rows may be a DataFrame with the model's columns, or an array in the form that the study was
    given. They are scaled and filled in as the training rows were.
    """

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

    def decision_function(self, X: Any) -> Array:
        """Return a score for each class; for two, how far the second of `classes_` is ahead."""
        outputs = self._listed_outputs(X)
        return outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else outputs

    def predict(self, X: Any) -> Array:
        """Return each row's class, or its number."""
        return self.decide(self.outputs(self._rows(X)))

    @available_if(Predictor.gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Return each row's probability of each class, in the order of `classes_`."""
        return special.softmax(self._listed_outputs(X).astype(float), axis=1)

    def flag(self, X: Any) -> Array:
        """Mark the rows that reach `target-sensitivity`'s threshold for the positive class."""
        if (threshold := self.model.card.threshold) is None:
            raise InputError("This model has no threshold. Train it with target-sensitivity=0.9.")
        outputs = self.outputs(self._rows(X))
        return outputs[:, 1] - outputs[:, 0] >= threshold

    def score(self, X: Any, y: Any) -> float:
        """Return the accuracy, or for a regression R²."""
        card = self.model.card
        if not card.schema.classes:
            return float(r2_score(y, self.predict(X)))
        numbers = {label.casefold(): at for label, at in card.label_numbers.items()}
        labels = [word_for(label).casefold() for label in np.asarray(y).tolist()]
        if strange := sorted(set(labels) - numbers.keys()):
            raise InputError(
                f"y has the labels {listing(strange)}. The model's are "
                f"{listing(card.schema.classes)}."
            )
        predicted = self.outputs(self._rows(X)).argmax(axis=1)
        return float(np.mean(predicted == [numbers[label] for label in labels]))

    def module(self) -> Any:
        """Return a network as a `torch.nn.Module` on the CPU, with its trained weights.

        It takes a Dataset's tensors as they are, and any other rows standardised. Its outputs are
        in the order of `results.summary["classes"]`.
        """
        if not self.model.card.layout.tensors:
            raise InputError(f"model={self.model.card.training.model} is no network.")
        return cast("Any", self.model.learner("cpu")).module_of(self.model.parameters)[0]

    def _listed_outputs(self, X: Any) -> Array:
        return self.outputs(self._rows(X))[:, self.model.card.listed_order or [0]]

    def _rows(self, X: Any) -> Array:
        card = self.model.card
        if not (hasattr(X, "__array__") or isinstance(X, Sequence)):
            raise InputError(f"X is a {type(X).__name__}. Give an array, a tensor or a DataFrame.")
        if not card.schema.columns:
            return new_rows.fit_images(np.asarray(X), card.task, card.data)
        names = [column.name for column in card.schema.columns]
        if not isinstance(X, pd.DataFrame):
            if np.shape(X)[1:] != (len(names),) or names != array_names(len(names)):
                raise InputError(f"Give a DataFrame with the columns {listing(names, 20)}.")
            X = pd.DataFrame(X, columns=names)
        sheet = frame_sheet(X, "the DataFrame")
        rows = new_rows.read_sheet(sheet, card.data, card.schema, labelled=False, keep_empty=True)
        for note in (*rows.notes, *unusual_notes(card, rows)):
            logging.getLogger("fedgen").warning(note)
        return rows.x
