"""Risks, gaps and metrics, from the sums that clients send."""

import math
from collections.abc import Mapping

import numpy as np

from clients.protocol.metric import Metric
from clients.protocol.specs import Array, Arrays
from fedgen_flwr.analysis import drift
from fedgen_flwr.analysis.statistics import GROUPS, PERCENTILES
from strategies.schedule import Plan
from strategies.stack import DivergedError, RunProgress

_EXPLODED = 1000
"""A regression has diverged if it ends this many times worse than always predicting zero."""


def measure(
    plan: Plan, run: RunProgress, round_: int, metrics: Mapping[str, Metric]
) -> dict[str, float]:
    """Return the figures of a run's latest evaluation, or raise `DivergedError`."""
    task, labels = plan.run.task, run.evidence["labels"]
    figures = _mean_losses(plan, run.client_sums)
    if not all(np.isfinite(figures.get(f"{group}_risk", 0)) for group in GROUPS):
        raise DivergedError(f"its risk after round {round_} is not finite")
    if task.classes:
        figures["guess_risk"] = float(1 - labels.max() / labels.sum())
    else:
        _, shift, square = labels / labels[0]
        figures["guess_risk"] = variance = max(float(square - shift**2), 0.0)
        of_zero = variance + (shift + task.label_scaling.mean[0]) ** 2
        if round_ == plan.run.last_scored and figures["empirical_risk"] > _EXPLODED * of_zero > 0:
            raise DivergedError(f"its training risk grew to {figures['empirical_risk']:.2g}")
    if "validation" in run.evidence:
        weight, total, _ = run.evidence["validation"][0]
        figures["validation_risk"] = float(total / weight)
        if not np.isfinite(total):
            raise DivergedError(f"its validation risk after round {round_} is not finite")
    if plan.run.looks_ahead and round_ < plan.run.rounds:
        figures |= drift.of_round(run.evidence["next"], run.evidence["latest"])
    if "optima" in run.evidence:  # for inputs N(0, I), an excess risk is a squared distance
        own, common, model = run.evidence["optima"] / labels[0]
        figures["excess_risk"] = float((model - common) @ (model - common))
        figures["semi_excess_risk"] = float((model - own) @ (model - own))
    for name, metric in metrics.items():
        for group in GROUPS:
            if sums := metric_sums(run.evidence, group, name):
                figures[f"{group}_{name}"] = float(metric.figure(sums))
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def metric_sums(evidence: Arrays, group: str, name: str) -> Arrays:
    """Return a metric's sums over a group of rows that weigh 1 in all, if there are any."""
    prefix = f"{group}/{name}/"
    return {
        key.removeprefix(prefix): value / evidence[f"{group}/weight"]
        for key, value in evidence.items()
        if key.startswith(prefix)
    }


def client_means(sums: Arrays, split: str, name: str) -> Array:
    """Return each client's mean loss on its 'train' or 'held' rows; NaN if it has none."""
    rows = sums[f"{split}/count/rows"]
    return sums[f"{split}/{name}"] / np.where(rows > 0, rows, np.nan)


def population_sizes(plan: Plan, sums: Arrays) -> Array:
    """Return the training rows of each client that the population risk covers, and 0 for others."""
    if not plan.run.counts_undrawn:
        return sums["train/count/rows"]
    sizes: Array = np.pad(plan.rows, (0, len(plan.unseen))) * (sums["held/count/rows"] > 0)
    return sizes


def in_population(plan: Plan, sums: Arrays) -> Array:
    """Mark the clients that the population risk covers."""
    return population_sizes(plan, sums) > 0


def _mean_losses(plan: Plan, sums: Arrays) -> dict[str, float]:
    """Average over clients. One that has not trained yet is in no empirical risk."""
    held, trained = sums["held/count/rows"], sums["train/count/rows"] > 0
    weights = np.concatenate([plan.weights, np.ones(len(plan.unseen))])
    groups = {
        "empirical": ("train", trained, weights),
        "population": ("held", in_population(plan, sums), weights),
    }
    if (unseen := (np.arange(len(held)) >= len(plan.clients)) & (held > 0)).any():
        groups["unseen"] = ("held", unseen, held if plan.run.by_size else weights)
    losses = [key[6:] for key in sums if key.startswith("train/") and key.count("/") == 1]
    figures = {
        f"{group}_{name}": _mean(client_means(sums, split, name)[members], weight[members])
        for name in losses
        for group, (split, members, weight) in groups.items()
    }
    for gap, left, right in (
        ("generalization_error", "population_risk", "empirical_risk"),
        ("margin_generalization_error", "population_risk", "empirical_margin_loss"),
        ("participation_gap", "unseen_risk", "population_risk"),
        ("personalisation_gain", "population_risk", "population_personal_risk"),
    ):
        if left in figures and right in figures:
            figures[gap] = figures[left] - figures[right]
    return figures


def spread_over_clients(sums: Arrays, unseen: Array, n: Array) -> dict[str, float]:
    """Return the three risks and both gaps weighted by size and not, and their percentiles.

    `n` is what `population_sizes` returns.
    """
    trained = sums["train/count/rows"] > 0
    groups = {
        "empirical": ("train", trained, sums["train/count/rows"]),
        "population": ("held", n > 0, n),
        "unseen": ("held", unseen & (sums["held/count/rows"] > 0), sums["held/count/rows"]),
    }
    figures = {}
    for group, (split, members, sizes) in groups.items():
        if members.any():
            risks = client_means(sums, split, "risk")[members]
            figures[f"{group}_risk_unweighted"] = float(risks.mean())
            figures[f"{group}_risk_weighted"] = _mean(risks, sizes[members])
            for level, value in zip(PERCENTILES, np.percentile(risks, PERCENTILES), strict=True):
                figures[f"{group}_risk_p{level:02d}"] = float(value)
    gaps = {
        "generalization_error": ("population", "empirical"),
        "participation_gap": ("unseen", "population"),
    }
    for gap, (left, right) in gaps.items():
        for form in ("unweighted", "weighted"):
            if (minuend := figures.get(f"{left}_risk_{form}")) is not None:
                figures[f"{gap}_{form}"] = minuend - figures[f"{right}_risk_{form}"]
    return figures


def worst_tenth(sums: Arrays, clients: Array) -> float:
    """Return the mean held-out risk of the tenth of the marked clients where it is highest."""
    risks = np.sort(client_means(sums, "held", "risk")[clients])
    return float(risks[-math.ceil(len(risks) / 10) :].mean())


def _mean(values: Array, weights: Array) -> float:
    return float(values @ weights / weights.sum()) if len(values) else np.nan
