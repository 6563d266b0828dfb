"""Refitting a regression's intercept to a new site's rows: calibration in the large."""

from dataclasses import replace

import numpy as np
from scipy import optimize, special

from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.errors import InputError
from clients.protocol.statistic import Sample
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.model.scored_rows import ScoredRows
from fedgen_flwr.statistics.class_sizes import ClassSizes


def recalibrated(model: SavedModel, scored: ScoredRows) -> tuple[SavedModel, float]:
    """Return a copy that predicts the rows' mean outcome on average, and what its outputs gain.

    The copy counts as a model with an unknown history, so it has no certificate and no ε.
    """
    card, rows = model.card, scored.rows
    is_regression = card.family.has_coefficients and card.layout.intercept == 1
    if not (is_regression and card.schema.columns):
        raise InputError(
            "--recalibrate is for a table's linear regression, or its logistic one of two classes, "
            "with an intercept. Leave it out, or train this model further with the key init."
        )
    if _fewest_people(rows) < FEWEST_PEOPLE:
        raise InputError(
            f"--recalibrate needs at least {FEWEST_PEOPLE} new cases, of each class if there are "
            "classes. Give more rows."
        )
    shift, parameters = _shift(rows), model.parameters.copy()
    unit = 1.0
    if not card.schema.classes and card.training.solver == "sgd":  # it predicts a scaled label
        unit = card.task.label_scaling.deviation[0]
    parameters[card.layout.part("intercept")] += shift / unit
    card = replace(
        card,
        pretrained=True,
        privacy=None,
        threshold=None if card.threshold is None else card.threshold + shift,  # flags the same rows
        recalibrated_on=(*card.recalibrated_on, scored.fingerprint),
    )
    return SavedModel(parameters, card), shift


def _fewest_people(rows: Sample) -> int:
    if not rows.schema.classes:
        return int(rows.sizes[0])
    return int(ClassSizes().add_up(rows)["people"].min())


def _shift(rows: Sample) -> float:
    """Return the maximum-likelihood constant to add to the predictions, or to the log odds."""
    if not rows.schema.classes:
        return float(rows.weighted_sum(rows.labels - rows.outputs[:, 0]))
    scores = rows.outputs[:, 1] - rows.outputs[:, 0]

    def surplus(shift: float) -> float:
        return float(rows.weighted_sum(special.expit(scores + shift) - rows.labels))

    reach = np.abs(scores).max() + 50
    return float(optimize.brentq(surplus, -reach, reach))
