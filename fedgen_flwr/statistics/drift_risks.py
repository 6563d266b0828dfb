"""Do the data change over time? docs/data.md explains the test.

The risk on the next period alone cannot tell, since it also falls as the model learns. So each
round's model is scored twice on rows that are new to it: the next shards, and the latest rows.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from clients.protocol.arrays import Arrays
from clients.protocol.run import Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals

LEVEL = 0.05


class DriftRisks(Statistic):
    """A round's risk on the next shards and on the latest rows, with their standard errors."""

    reveals = Reveals.ERRORS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        return {"moments": rows.moments(rows.risk)}

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        if len(totals) < 2:
            return {}
        risks = {rows: float(total.means["moments"][0, 1]) for rows, total in totals.items()}
        centre, found = sum(risks.values()) / 2, {}
        for rows, total in totals.items():
            scatter = total.sums["moments"][1] @ [centre**2, -2 * centre, 1]
            found[f"{rows}_risk"] = risks[rows]
            found[f"{rows}_risk_se"] = math.sqrt(max(scatter, 0)) / total.weight
        return found


def of_run(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return by how much the latest rows' risk is the higher one, and the one-sided p-value."""
    names = ("next_risk", "next_risk_se", "latest_risk", "latest_risk_se")
    rounds = [[row[name] for name in names] for row in history if row.keys() >= set(names)]
    if not rounds:
        return {}
    next_, next_se, latest, latest_se = np.array(rounds).T
    # Every round has its own next shards. All share the latest rows, so those errors may add up.
    error = math.hypot(float(np.linalg.norm(next_se)) / len(rounds), latest_se.mean())
    rise = float((latest - next_).mean())
    return {"drift_rise": rise, "drift_p": float(special.ndtr(-rise / error)) if error else 1.0}
