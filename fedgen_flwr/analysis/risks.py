"""From risks to gaps, spreads and rates: for a study, a measured app and `evaluate` alike."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.messages import Sums
from clients.protocol.metric import TARGETS
from clients.protocol.run import REPORTED, RowSet
from clients.protocol.standard_errors import error_of_a_share
from clients.protocol.statistic import Figures, Totals
from fedgen_flwr.analysis.meanings import GAPS, PERCENTILES
from fedgen_flwr.metrics.auc import LOWER_EDGES

ClientRisks: TypeAlias = Mapping[str, tuple[Array, Array]]
"""For each set of rows, each client's risk and its size. A size of 0 leaves the client out."""


def with_gaps(figures: Figures) -> Figures:
    """Add the gaps between these figures, unless a statistic has worked one out in its own way."""
    gaps = {
        gap: figures[a] - figures[b] for gap, (a, b) in GAPS.items() if figures.keys() >= {a, b}
    }
    return figures | {gap: value for gap, value in gaps.items() if gap not in figures}


def spread_over_clients(clients: ClientRisks) -> Figures:
    """Return the three risks and both gaps weighted by size and not, and their percentiles."""
    unweighted, weighted, percentiles = {}, {}, {}
    for rows, (risks, sizes) in clients.items():
        if not (counts := sizes > 0).any():
            continue
        unweighted[f"{rows}_risk"] = float(risks[counts].mean())
        weighted[f"{rows}_risk"] = float(np.average(risks[counts], weights=sizes[counts]))
        values = np.percentile(risks[counts], PERCENTILES).tolist()
        for level, value in zip(PERCENTILES, values, strict=True):
            percentiles[f"{rows}_risk_p{level:02d}"] = value
    forms = {"unweighted": with_gaps(unweighted), "weighted": with_gaps(weighted)}
    means = {f"{name}_{form}": own[name] for form, own in forms.items() for name in own}
    return means | percentiles


def threshold_for(totals: Totals, given: Sums, target: float) -> float | None:
    """Return the highest score that flags `target` of the positive validation rows.

    It is where a merged bin of the AUC's `totals` begins, so the rates at it are exact.
    """
    if not target or RowSet.VALIDATION not in totals:
        return None
    found = totals[RowSet.VALIDATION].means["counts"][1, ::-1].cumsum()[::-1]
    if not found[0]:
        return None
    last_needed = np.flatnonzero(found >= (target - 1e-12) * found[0])[-1]
    return float(LOWER_EDGES[np.argmax(given["auc"][TARGETS] == last_needed)])


def at_threshold(totals: Totals, threshold: float) -> Figures:
    """Return the rates at a threshold on each set of rows, from the AUC's totals."""
    figures = {"threshold": threshold}
    for group in (rows for rows in REPORTED if rows in totals):
        counts = totals[group].means["counts"]
        classes = np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)
        flagged = counts[:, threshold <= LOWER_EDGES].sum(axis=1) / classes
        errors = error_of_a_share(flagged, totals[group].units * classes)
        figures |= {
            f"{group}_sensitivity_at_threshold": float(flagged[1]),
            f"{group}_sensitivity_at_threshold_se": float(errors[1]),
            f"{group}_specificity_at_threshold": float(1 - flagged[0]),
            f"{group}_specificity_at_threshold_se": float(errors[0]),
        }
    return figures
