"""The decision curve (Vickers and Elkin 2006), from the AUC's histograms. No site sends more.

Someone who acts at a risk of t or more takes a false alarm to cost t / (1 - t) of a found event.
The net benefit is the share of rows that are found events, less that cost for each false alarm.
"""

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.arrays import Array
from fedgen_flwr.metrics.auc import LOWER_EDGES

NET_BENEFIT = "net_benefit"
THRESHOLDS = np.arange(100) / 100
"""At 0 everyone is treated, so the first net benefit is the share of events."""


def net_benefit(counts: Array) -> Array:
    """Return a `Metric.curve` of histograms [2, bins] of log odds, whose rows weigh 1 in all."""
    alarms, found = counts @ (LOWER_EDGES[:, None] >= special.logit(THRESHOLDS))
    benefit = found - alarms * THRESHOLDS / (1 - THRESHOLDS)
    return np.array([THRESHOLDS, benefit, np.ones(len(THRESHOLDS))])


def beside_treating_all(points: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of such curves' points, and the net benefit of treating everyone."""
    benefit = points.groupby("point")["y"].mean().to_numpy(float)
    treating_all = benefit[0] - (1 - benefit[0]) * THRESHOLDS / (1 - THRESHOLDS)
    return pd.DataFrame({"threshold": THRESHOLDS, "model": benefit, "treat_all": treating_all})
