"""A saved model applied to a file: `fedgen predict` and `fedgen evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from clients.data import new_rows
from clients.data.dataset import Labels
from clients.data.new_rows import NewRows
from clients.data.pool import class_groups
from clients.learners.base import class_margins
from clients.protocol.errors import InputError, listing
from fedgen_flwr.analysis.statistics import estimate
from fedgen_flwr.estimator import Estimator
from fedgen_flwr.recognising import trained_rows_among
from fedgen_flwr.results.models import SavedModel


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
    if model.card.threshold is not None:
        table["flagged"] = table["score"] >= model.card.threshold
    if estimator.gives_probabilities():
        names = [f"probability_{name}" for name in model.card.schema.classes]
        table = table.join(
            pd.DataFrame(special.softmax(outputs.astype(float), axis=1), columns=names)
        )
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


def _new_rows(model: SavedModel, path: Path) -> NewRows:
    """Read a file's labelled rows, without those that the model was trained on."""
    rows = _read(model, path, labelled=True)
    if (trained := trained_rows_among(model.card, rows.x)) is None:
        note = (
            "The study's data are not here as they were, so FedGen cannot check that these rows "
            "are new to the model. If they are not, the interval does not hold."
        )
        return replace(rows, notes=(*rows.notes, note))
    if not trained.any():
        return rows
    if (~trained).sum() < 2:
        raise InputError(
            f"The model was trained on the rows of {path.name}, so they say nothing of its risk. "
            "Give rows that are new to it."
        )
    note = (
        f"Warning: the model was trained on {trained.sum():,} of these {len(trained):,} rows "
        f"(first: row {rows.numbers[trained.argmax()]}). They are left out."
    )
    assert rows.y is not None
    y = (
        replace(rows.y, codes=rows.y.codes[~trained])
        if isinstance(rows.y, Labels)
        else rows.y[~trained]
    )
    return NewRows(rows.x[~trained], y, rows.numbers[~trained], (*rows.notes, note))


def evaluate_file(model: SavedModel, path: Path, width: float | None = None) -> dict[str, Any]:
    """Score a model on a file's rows, and say how many rows an interval of `width` needs."""
    if width is not None and not 1e-5 <= width < np.inf:
        raise InputError(f"A width of {width} is not allowed. Give a number from 0.00001.")
    card, rows = model.card, _new_rows(model, path)
    outputs, notes = Estimator(model).outputs(rows.x), list(rows.notes)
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
