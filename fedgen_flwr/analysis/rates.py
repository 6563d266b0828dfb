"""Power laws in K and n, and their slopes."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from fedgen_flwr.analysis.intervals import Estimate, estimate
from fedgen_flwr.analysis.meanings import FIGURES
from fedgen_flwr.analysis.statistics import Sweep, label

PREDICTED_SLOPES = {
    # HLL23: Theorems 2 and 3 for the excess risks, and Lemmas 1 and 2 (upper bounds) for the gaps.
    "excess_risk": {"K": -1.0, "n": 0.0},
    "semi_excess_risk": {"K": -1.0, "n": -1.0},
    "generalization_error": {"K": -0.5, "n": -0.5},
    "participation_gap": {"K": -0.5, "n": 0.0},
}


@dataclass(frozen=True)
class PowerLaw:
    """A straight line through log(mean figure) against log(size).

    `influence` [trials, 2] is each trial's linearised pull on the intercept and the slope, so
    that intervals respect the pairing of the trials (the delta method).
    """

    sizes: Array
    line: Array
    influence: pd.DataFrame
    overlap: float

    @property
    def slope(self) -> Estimate:
        """The exponent."""
        return estimate(self.line[1] + self.influence["slope"].to_numpy(), self.overlap)

    def log_size_for(self, target: float) -> Estimate:
        """Return the log of the size at which the line reaches `target`."""
        intercept, slope = self.line
        at = (math.log(target) - intercept) / slope
        return estimate(at - self.influence.to_numpy() @ [1, at] / slope, self.overlap)


def fit(group: Sweep, key: str, figure: str) -> PowerLaw | None:
    """Fit runs that differ in `key` alone; None unless every mean is above zero."""
    columns = {size: runs.by_trial(figure) for size, runs in group.by(key).items()}
    table = pd.DataFrame(columns).dropna()
    sizes, means = np.array(list(columns), float), table.mean().to_numpy()
    if len(sizes) < 2 or not ((means > 0).all() and (sizes > 0).all()):
        return None
    solver = np.linalg.pinv(np.column_stack([np.ones(len(sizes)), np.log(sizes)]))
    pulls = (table.to_numpy() / means - 1) @ solver.T
    influence = pd.DataFrame(pulls, table.index, ["intercept", "slope"])
    return PowerLaw(sizes, solver @ np.log(means), influence, group.overlap)


def splits_same_rows(group: Sweep, key: str) -> bool:
    """Whether n falls as K grows, as it does when n=0 deals out all the rows."""
    if key != "K" or "n" not in group.runs:
        return False
    totals = group.runs.groupby("K")["train_rows"].mean()
    all_rows = len(totals) > 1 and not group.runs["n"].any() and max(totals) < 1.02 * min(totals)
    return all_rows or group.runs["n"].nunique() > 1


def slopes(sweep: Sweep) -> pd.DataFrame:
    """Return every figure's log-log slope in K and in n, beside the predicted one."""
    rows = []
    for key in (key for key in ("K", "n") if key in sweep.keys):
        for others, group in sweep.holding_all_but(key):
            for figure in sweep.figures:
                if figure in FIGURES[1:] and (law := fit(group, key, figure)):
                    found, predicted = law.slope, PREDICTED_SLOPES.get(figure, {}).get(key, np.nan)
                    if splits_same_rows(group, key):
                        predicted = np.nan
                    rows.append(
                        {"figure": figure, "in": key, "at": label(others), "slope": found.mean}
                        | {"low": found.low, "high": found.high, "predicted": predicted}
                    )
    return pd.DataFrame(rows)
