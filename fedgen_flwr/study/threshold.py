"""The key `target-sensitivity`: a threshold chosen on validation rows, and measured on the rest."""

import numpy as np

from clients.protocol.specs import Arrays
from fedgen_flwr.analysis.statistics import GROUPS
from fedgen_flwr.metrics.auc import LOWER_EDGES
from fedgen_flwr.study.risks import metric_sums


def at_sensitivity(evidence: Arrays, target: float) -> dict[str, float]:
    """Return the highest score that flags `target` of the positive validation rows, and its rates.

    It is an edge of the histograms that the clients have sent, so the rates are exact.
    """
    if not target or not (sums := metric_sums(evidence, "validation", "auc")):
        return {}
    found = sums["counts"][1, ::-1].cumsum()[::-1]
    if not found[0]:
        return {}
    edge = np.flatnonzero(found >= (target - 1e-12) * found[0])[-1]
    figures = {"threshold": float(LOWER_EDGES[edge])}
    for group in GROUPS:
        if sums := metric_sums(evidence, group, "auc"):
            totals = sums["counts"].sum(axis=1)
            flagged = sums["counts"][:, edge:].sum(axis=1) / np.where(totals > 0, totals, np.nan)
            figures[f"{group}_sensitivity_at_threshold"] = float(flagged[1])
            figures[f"{group}_specificity_at_threshold"] = float(1 - flagged[0])
    return figures
