"""`fedgen evaluate`: a saved model's error and metrics on a file's rows."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.arrays import group_means
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.histograms import moved, targets_for
from clients.protocol.metric import Metric, figures_of, means_of
from clients.protocol.plugins import build
from clients.protocol.run import Plugin
from clients.protocol.standard_errors import LARGE_ERROR, error_of_a_mean
from clients.protocol.statistic import Limits, Sample
from fedgen_flwr.analysis.intervals import as_columns, of_trained_models
from fedgen_flwr.analysis.net_benefit import NET_BENEFIT, net_benefit
from fedgen_flwr.bounds.risk import invert_kl
from fedgen_flwr.config.catalogue import reference
from fedgen_flwr.config.named_metrics import usual_metrics
from fedgen_flwr.model.predicting import Predictor
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.model.scored_rows import ScoredRows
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


def evaluate(model: SavedModel, scored: ScoredRows, width: float | None = None) -> dict[str, Any]:
    """Return a model's figures on new rows, and how many rows an interval of `width` needs.

    With groups, the figures are means over them, and `rows_needed` counts them.
    """
    rows = scored.rows
    found: dict[str, Any] = {"rows": len(rows.labels)}
    if rows.groups is not None:
        found |= {"groups": len(rows.groups), "unit": "groups"}
    found |= _error_rate(rows, width) if rows.schema.classes else _squared_error(rows, width)
    metrics, intervals = _metrics(model), {}
    figures = figures_of(metrics, rows)
    for name, metric in metrics.items():
        value, error = np.array([figures[name]]), figures[f"{name}_se"]
        intervals[name] = of_trained_models(value, error, 1, metric.limits).within(*metric.limits)
    return found | {"metrics": as_columns(intervals), "notes": list(scored.notes)}


def _metrics(model: SavedModel) -> dict[str, Metric]:
    """Return the metrics that a study of this model has by default, by their columns' names."""
    metrics = {
        name.replace("-", "_"): build(Plugin("metrics", reference("metrics", name)), Metric)
        for name in usual_metrics(model.card.schema)
    }
    if Predictor(model).gives_probabilities():
        return metrics
    return {name: metric for name, metric in metrics.items() if not metric.needs_probabilities}


def curve_points(model: SavedModel, rows: Sample) -> pd.DataFrame:
    """Return rows like those of curves.csv. As there, no bin is about a few people."""
    metrics, units, curves = _metrics(model), float(rows.sizes[0]), {}
    if len(rows.schema.classes) == 2 and metrics and units >= FEWEST_PEOPLE:
        means = means_of(metrics["auc"], rows)
        merged = moved(means, targets_for([units * means["counts"].sum(axis=0)], FEWEST_PEOPLE))
        curves = {name: metric.curve(merged) for name, metric in metrics.items()}
        if "calibration_slope" in metrics:
            curves[NET_BENEFIT] = net_benefit(merged["counts"])
    labels = {"run": 0, "client": "", "unseen": True}
    return pd.DataFrame(
        labels | {"metric": name, "point": at, "x": x, "y": y, "weight": weight}
        for name, curve in curves.items()
        if curve is not None
        for at, (x, y, weight) in enumerate(curve.T)
    )


def _squared_error(rows: Sample, width: float | None) -> dict[str, Any]:
    """Return the mean of the rows' or groups' squared errors, with a study's interval."""
    squares = group_means((rows.outputs[:, 0] - rows.labels) ** 2, rows.groups)
    risk, count = float(squares.mean()), len(squares)
    error = error_of_a_mean(float(squares.var()), float(count), LARGE_ERROR * risk)
    found = of_trained_models(np.array([risk]), error, 1, (0, np.inf))
    width = width or (found.high - found.low) / 2
    needed = math.ceil(count * ((found.high - found.low) / width) ** 2) if width > 0 else count
    figures = {"risk": risk, "low": max(found.low, 0), "high": found.high, "exact": False}
    return figures | {"width": width, "rows_needed": needed}


def _error_rate(rows: Sample, width: float | None) -> dict[str, Any]:
    """Return the share of wrong predictions, as a mean over the rows or their groups."""
    y, sizes, classes = rows.labels, rows.groups, rows.schema.classes
    wrong = rows.outputs.argmax(axis=1) != y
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
