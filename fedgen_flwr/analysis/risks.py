"""From scores to risks, gaps and rates: for a study, a measured app and `evaluate` alike."""

import math
from typing import NamedTuple

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.run import RowSet
from clients.protocol.scores import ClientScores, ScoresBySet, Totals, TotalsBySet
from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr.analysis.statistics import GROUPS, PERCENTILES
from fedgen_flwr.metrics.auc import LOWER_EDGES

SET_OF_GROUP = dict(zip(GROUPS, (RowSet.TRAINED, RowSet.HELD_OUT, RowSet.UNSEEN), strict=True))
_GAPS = (
    ("generalization_error", "population_risk", "empirical_risk"),
    ("margin_generalization_error", "population_risk", "empirical_margin_loss"),
    ("participation_gap", "unseen_risk", "population_risk"),
    ("personalisation_gain", "population_risk", "population_personal_risk"),
)


class Weights(NamedTuple):
    """How much each client counts in each of the three risks, [clients]; 0 if it is not in it."""

    empirical: Array
    population: Array
    unseen: Array

    def equal(self) -> "Weights":
        """Return the weights with which the same clients count the same."""
        return Weights(*((weights > 0).astype(float) for weights in self))


def _by_group(scores: ScoresBySet, weights: Weights) -> dict[str, tuple[ClientScores, Array]]:
    sets = (scores[RowSet.TRAINED], scores[RowSet.HELD_OUT], scores[RowSet.HELD_OUT])
    groups = zip(GROUPS, sets, weights, strict=True)
    return {group: (own, weight) for group, own, weight in groups if weight.any()}


def mean_losses(scores: ScoresBySet, weights: Weights) -> dict[str, float]:
    """Return each loss's mean over the clients of each group, and the gaps between them."""
    groups = _by_group(scores, weights)
    figures = {
        f"{group}_{loss}": float(own.means(loss)[weight > 0] @ weight[weight > 0] / weight.sum())
        for loss in scores[RowSet.HELD_OUT].losses
        for group, (own, weight) in groups.items()
    }
    gaps = ((gap, a, b) for gap, a, b in _GAPS if a in figures and b in figures)
    return figures | {gap: figures[left] - figures[right] for gap, left, right in gaps}


def at_the_training_mix(figures: dict[str, float], by_class: Array) -> dict[str, float]:
    """Return the gaps to a test split, with each of its classes weighted as in the training rows.

    Otherwise another mix of classes would pass for overfitting. `by_class` is [training and test
    rows, weight of the rows and of their errors, classes]. A class that the test split lacks is in
    neither side of the gap.
    """
    (trained, trained_errors), (tested, test_errors) = by_class
    both = (trained > 0) & (tested > 0)
    if not both.any():
        return {"generalization_error": math.nan}
    rises = test_errors[both] / tested[both] - trained_errors[both] / trained[both]
    gap = float(np.average(rises, weights=trained[both]))
    risk = figures["empirical_risk"] + gap
    found = {"reweighted_risk": risk, "generalization_error": gap}
    if "empirical_margin_loss" in figures:
        found["margin_generalization_error"] = risk - figures["empirical_margin_loss"]
    return found


def spread_over_clients(scores: ScoresBySet, sizes: Weights) -> dict[str, float]:
    """Return the three risks and both gaps weighted by size and not, and their percentiles."""
    risks = {
        name: ClientScores(own.rows, {"risk": own.losses["risk"]}) for name, own in scores.items()
    }
    figures = {
        f"{name}_{form}": value
        for form, weights in (("unweighted", sizes.equal()), ("weighted", sizes))
        for name, value in mean_losses(risks, weights).items()
    }
    for group, (own, size) in _by_group(scores, sizes).items():
        values = np.percentile(own.means()[size > 0], PERCENTILES)
        for level, value in zip(PERCENTILES, values, strict=True):
            figures[f"{group}_risk_p{level:02d}"] = float(value)
    return figures


def worst_tenth(held: ClientScores, clients: Array, loss: str = "risk") -> float:
    """Return the mean risk of the tenth of the marked clients where it is highest."""
    risks = np.sort(held.means(loss)[clients])
    return float(risks[-math.ceil(len(risks) / 10) :].mean())


def detection(held: ClientScores, together: Array | None = None) -> Arrays:
    """Return sensitivity and specificity: of each client, or of those marked `together`."""
    if not held.counts:
        return {}
    columns = np.array(
        [held.rows, held.losses["risk"], *map(held.counts.get, ("positives", "missed"))]
    )
    rows, errors, positives, missed = columns if together is None else columns[:, together].sum(1)
    negatives = rows - positives
    return {
        "sensitivity": 1 - missed / np.where(positives > 0, positives, np.nan),
        "specificity": 1 - (errors - missed) / np.where(negatives > 0, negatives, np.nan),
    }


def metric_sums(totals: TotalsBySet, rows: RowSet, metric: str) -> Arrays:
    """Return a metric's sums over a set of rows that weigh 1 in all, if there are any."""
    return totals.get(rows, Totals()).of_metric(metric)


def threshold_for(totals: TotalsBySet, targets: Arrays, target: float) -> float | None:
    """Return the highest score that flags `target` of the positive validation rows.

    It is where a merged bin of the histograms begins, so the rates at it are exact. `targets` is
    the run's `bin_targets`.
    """
    if not target or not (sums := metric_sums(totals, RowSet.VALIDATION, "auc")):
        return None
    found = sums["counts"][1, ::-1].cumsum()[::-1]
    if not found[0]:
        return None
    last_needed = np.flatnonzero(found >= (target - 1e-12) * found[0])[-1]
    return float(LOWER_EDGES[np.argmax(targets["auc"] == last_needed)])


def at_threshold(
    totals: TotalsBySet, threshold: float, units: dict[str, float]
) -> dict[str, float]:
    """Return the rates at a threshold on each group of rows, which is worth so many `units`."""
    figures = {"threshold": threshold}
    for group, count in units.items():
        if (counts := metric_sums(totals, SET_OF_GROUP[group], "auc").get("counts")) is None:
            continue
        classes = np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)
        flagged = counts[:, threshold <= LOWER_EDGES].sum(axis=1) / classes
        errors = error_of_a_share(flagged, count * classes)
        figures |= {
            f"{group}_sensitivity_at_threshold": float(flagged[1]),
            f"{group}_sensitivity_at_threshold_se": float(errors[1]),
            f"{group}_specificity_at_threshold": float(1 - flagged[0]),
            f"{group}_specificity_at_threshold_se": float(errors[0]),
        }
    return figures
