"""Risks and gaps, from the sums that clients send."""

import numpy as np

from clients.protocol.terms import Array

PERCENTILES = (5, 25, 50, 75, 95)
_COUNTS = ("rows", "positives", "missed_positives")


def client_means(sums: dict[str, Array], split: str, name: str) -> Array:
    """Return each client's mean loss on its 'train' or 'held' rows; NaN if it has none."""
    rows = sums[f"{split}/rows"]
    means: Array = sums[f"{split}/{name}"] / np.where(rows > 0, rows, np.nan)
    return means


def summarise(
    sums: dict[str, Array], weights: Array, unseen: Array, *, by_size: bool
) -> dict[str, float]:
    """Average over clients. All arrays are [clients], and `unseen` marks those that never train.

    A client that has not trained yet is in neither the empirical nor the population risk.
    """
    trained = sums["train/rows"] > 0
    groups = {"empirical": ("train", trained, weights), "population": ("held", trained, weights)}
    if (unseen := unseen & (sums["held/rows"] > 0)).any():
        groups["unseen"] = ("held", unseen, sums["held/rows"] if by_size else np.ones(len(weights)))
    losses = [key[6:] for key in sums if key.startswith("train/") and key[6:] not in _COUNTS]
    figures = {
        f"{group}_{name}": _mean(client_means(sums, split, name)[members], weight[members])
        for name in losses
        for group, (split, members, weight) in groups.items()
    }
    figures["generalization_error"] = figures["population_risk"] - figures["empirical_risk"]
    if "empirical_margin_loss" in figures:
        gap = figures["population_risk"] - figures["empirical_margin_loss"]
        figures["margin_generalization_error"] = gap
    if "unseen" in groups:
        figures["participation_gap"] = figures["unseen_risk"] - figures["population_risk"]
    return figures


def spread_over_clients(sums: dict[str, Array], unseen: Array) -> dict[str, float]:
    """Return the three risks and both gaps weighted by size and not, and their percentiles."""
    trained = sums["train/rows"] > 0
    groups = {
        "empirical": ("train", trained, sums["train/rows"]),
        "population": ("held", trained, sums["train/rows"]),
        "unseen": ("held", unseen & (sums["held/rows"] > 0), sums["held/rows"]),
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


def excess_risks(lines: Array) -> dict[str, float]:
    """Return exact excess risks for inputs N(0, I), or nothing for a model that is not linear.

    `lines` is [3, inputs + 1]: the clients' optimum, the common optimum, and the model.
    """
    semi_excess, excess = ((lines[2] - lines[:2]) ** 2).sum(axis=1).tolist()
    return {} if np.isnan(excess) else {"excess_risk": excess, "semi_excess_risk": semi_excess}


def guess_risk(label_sums: Array, *, regression: bool) -> float:
    """Return the risk of the best constant prediction: the commonest class, or the mean."""
    if not regression:
        return float(1 - label_sums.max() / label_sums.sum())
    _, mean, square = label_sums / label_sums[0]
    return max(float(square - mean**2), 0.0)


def _mean(values: Array, weights: Array) -> float:
    return float(values @ weights / weights.sum()) if len(values) else np.nan
