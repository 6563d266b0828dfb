"""`fedgen evaluate`: a saved model's error on a file's rows."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from clients.data.dataset import Labels
from clients.data.read.cells import as_words
from clients.data.read.copies import copied_rows
from clients.data.read.identifiers import repeated_identifiers
from clients.data.read.new_rows import NewRows
from clients.protocol.arrays import Array, group_means
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import as_spelt, fold
from clients.protocol.standard_errors import LARGE_ERROR, error_of_a_mean
from clients.protocol.statistic import Limits
from fedgen_flwr.analysis.intervals import of_trained_models
from fedgen_flwr.bounds.risk import invert_kl
from fedgen_flwr.model.predicting import Predictor, read_rows, unusual_inputs, unusual_notes
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.model.trained_rows import (
    groups_of,
    in_order_of_groups,
    in_trained_groups,
    trained_rows_among,
)
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.statistics.constant_guess import risk_of_guessing
from fedgen_flwr.statistics.detection_rates import marks, rates


def exact_interval(errors: float, rows: int) -> Limits:
    """Return the two-sided 95% Clopper-Pearson interval."""
    low = special.betaincinv(errors, rows - errors + 1, 0.025) if errors else 0.0
    high = special.betainccinv(errors + 1, rows - errors, 0.025) if errors < rows else 1.0
    return float(low), float(high)


def kl_interval(errors: float, groups: int) -> Limits:
    """Return a two-sided 95% interval that holds for any losses from 0 to 1, such as groups'."""
    risk, budget = errors / groups, np.log(2 / 0.05) / groups
    high, not_low = invert_kl(np.array([risk, 1 - risk]), np.full(2, budget)).tolist()
    return 1 - not_low, high


def rows_for_width(risk: float, width: float, interval: Callable[[float, int], Limits]) -> int:
    """Return how many rows make an interval at this risk no wider than `width`."""

    def is_enough(rows: int) -> bool:
        low, high = interval(risk * rows, rows)
        return high - low <= width

    return bisect_left(range(1 << 40), True, lo=1, key=is_enough)


def _new_rows(model: SavedModel, path: Path) -> NewRows:
    """Read a file's labelled rows, without copies and those that the model was trained on."""
    card, rows = model.card, read_rows(model, path, labelled=True)
    has_groups = bool(card.data.group_column)
    rows = rows if card.data.independent_rows or has_groups else _independent(rows, card)
    if card.schema.columns:
        unusual = unusual_notes(unusual_inputs(card, rows.x), rows.numbers)
        rows = replace(rows, notes=rows.notes + unusual)
    trained = in_trained_groups(rows, card) if has_groups else trained_rows_among(card, rows.x)
    if trained is None:
        why = "The study's data are not here as they were"
        note = (
            f"{'A private model has no record of its data' if card.privacy else why}, so FedGen "
            "cannot check that these rows are new to the model. If they are not, the interval does "
            "not hold."
        )
        return replace(rows, notes=(*rows.notes, note))
    if len({record.fingerprints for record in card.trained_on}) > 1 or card.pretrained:
        note = (
            "The model goes on from weights that may have been trained on other data, and FedGen "
            "cannot check that these rows were not among those."
        )
        rows = replace(rows, notes=(*rows.notes, note))
    if not trained.any():
        return rows
    if (~trained).sum() < 2:
        raise InputError(
            f"The model was trained on the rows of {path.name}, so they say nothing of its risk. "
            "Give rows that are new to it"
            + (", under group names that the study did not have." if has_groups else ".")
        )
    whose = "the groups of " if has_groups else ""
    note = (
        f"Warning: the model was trained on {whose}{trained.sum():,} of these {len(trained):,} "
        f"rows (first: row {rows.numbers[trained.argmax()]}). They are left out."
    )
    if has_groups:
        note += " That goes by their names alone. If they are others, give them other names."
    return rows.keeping(~trained, note)


def _independent(rows: NewRows, card: ModelCard) -> NewRows:
    """Count copies once, and warn of a repeated identifier: the interval needs separate cases."""
    assert rows.y is not None
    labels = rows.y.codes if isinstance(rows.y, Labels) else rows.y
    if (copied := copied_rows(rows.x, labels)).any():
        note = (
            f"Warning: {copied.sum():,} of the {len(copied):,} rows are copies of earlier ones, "
            "which is more than chance explains. Each counts once."
        )
        rows, labels = rows.keeping(~copied, note), labels[~copied]
    if rows.others is None:
        return rows
    others = dict(zip(map(fold, rows.others.column_names), rows.others.columns, strict=True))
    owners = np.zeros(len(labels), int)
    if (client := others.pop(fold(card.data.client_column), None)) is not None:
        owners = as_words(client)[0] + 1
    others.pop(fold(card.data.label_column), None)
    values = {str(at): column for at, column in enumerate([labels, *rows.x.T])}
    if not (names := repeated_identifiers(others, values, owners)):
        return rows
    name = names[0]
    note = (
        f"Warning: column {name!r} looks like an identifier that several rows share. Such rows are "
        f"not independent, so the interval is too narrow. If the model was trained on other rows "
        f"of the same {name!r}, the risk is too low as well."
    )
    return replace(rows, notes=(*rows.notes, note))


def evaluate_file(model: SavedModel, path: Path, width: float | None = None) -> dict[str, Any]:
    """Score a model on a file's rows, and say how many rows an interval of `width` needs.

    With groups, the risk is a mean over them, and `rows_needed` counts them.
    """
    if width is not None and not 1e-5 <= width < np.inf:
        raise InputError(f"A width of {width} is not allowed. Give a number from 0.00001.")
    card = model.card
    rows, y = _with_labels(_new_rows(model, path), card, path)
    outputs, sizes, found = Predictor(model).outputs(rows.x), None, dict[str, Any](rows=len(y))
    if card.data.group_column:
        order, sizes = in_order_of_groups(groups_of(rows, card))
        outputs, y = outputs[order], y[order]
        found |= {"groups": len(sizes), "unit": "groups"}
    if card.schema.classes:
        found |= _error_rate(outputs.argmax(axis=1) != y, y, sizes, card.schema.classes, width)
    else:
        found |= _squared_error(group_means((outputs[:, 0] - y) ** 2, sizes), width)
    return found | {"notes": list(rows.notes)}


def _with_labels(rows: NewRows, card: ModelCard, path: Path) -> tuple[NewRows, Array]:
    """Return the rows that the model knows a label for, with their class numbers or values."""
    if not isinstance(rows.y, Labels):
        return rows, np.asarray(rows.y)
    numbers = card.label_numbers
    names = [as_spelt(name, numbers) if card.schema.columns else name for name in rows.y.names]
    y = np.array([numbers.get(name, -1) for name in names])[rows.y.codes]
    if not (strange := [name for name in names if name not in numbers]):
        return rows, y
    if card.data.classes == "all" or (y < 0).all():
        raise InputError(
            f"{path.name} has the labels {listing(strange)}. Code them as the model's: "
            f"{listing(card.schema.classes)}."
        )
    note = f"{(y < 0).sum():,} rows of other classes ({listing(strange)}) were left out."
    return rows.keeping(y >= 0, note), y[y >= 0]


def _squared_error(squares: Array, width: float | None) -> dict[str, Any]:
    """Return the mean of the rows' or groups' squared errors, with a study's interval."""
    risk, count = float(squares.mean()), len(squares)
    error = error_of_a_mean(float(squares.var()), float(count), LARGE_ERROR * risk)
    found = of_trained_models(np.array([risk]), error, 1, (0, np.inf))
    width = width or (found.high - found.low) / 2
    needed = math.ceil(count * ((found.high - found.low) / width) ** 2) if width > 0 else count
    figures = {"risk": risk, "low": max(found.low, 0), "high": found.high, "exact": False}
    return figures | {"width": width, "rows_needed": needed}


def _error_rate(
    wrong: Array, y: Array, sizes: Array | None, classes: tuple[str, ...], width: float | None
) -> dict[str, Any]:
    """Return the share of rows that are `wrong`, as a mean over any groups of these `sizes`."""
    count, interval = (len(y), exact_interval) if sizes is None else (len(sizes), kl_interval)
    errors = float(group_means(wrong, sizes).sum())
    low, high = interval(errors, count)
    found: dict[str, Any] = {
        "risk": errors / count,
        "low": low,
        "high": high,
        "exact": sizes is None,
    }
    shares = None if sizes is None else np.repeat(1 / sizes, sizes)
    found["commonest_class_risk"] = risk_of_guessing(np.bincount(y, shares))
    if len(classes) == 2:
        sums = {name: group_means(own, sizes).sum() for name, own in marks(y, wrong * 1.0).items()}
        found |= {name: float(rate) for name, rate in rates(sums).items()}
        found["positive_class"] = classes[1]
    width = width or (high - low) / 2
    return found | {"width": width, "rows_needed": rows_for_width(errors / count, width, interval)}
