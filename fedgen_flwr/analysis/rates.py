"""Power laws in K and n: their slopes, and what they say of more clients or more rows."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from clients.protocol.errors import InputError
from clients.protocol.specs import Array
from fedgen_flwr.analysis.statistics import FIGURES, Estimate, Sweep, estimate, label

PREDICTED_SLOPES = {
    # HLL23: Theorems 2 and 3 for the excess risks, and Lemmas 1 and 2 (upper bounds) for the gaps.
    "excess_risk": {"K": -1.0, "n": 0.0},
    "semi_excess_risk": {"K": -1.0, "n": -1.0},
    "generalization_error": {"K": -0.5, "n": -0.5},
    "participation_gap": {"K": -0.5, "n": 0.0},
}
_GAPS = ("excess_risk", "participation_gap", "generalization_error")
_RISKS = ("excess_risk", "unseen_risk", "population_risk")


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
    columns = {labels[key]: runs.by_trial(figure) for labels, runs in group.split([key])}
    table = pd.DataFrame(columns).dropna()
    sizes, means = np.array(list(columns), float), table.mean().to_numpy()
    if len(sizes) < 2 or not ((means > 0).all() and (sizes > 0).all()):
        return None
    solver = np.linalg.pinv(np.column_stack([np.ones(len(sizes)), np.log(sizes)]))
    pulls = (table.to_numpy() / means - 1) @ solver.T
    influence = pd.DataFrame(pulls, table.index, ["intercept", "slope"])
    return PowerLaw(sizes, solver @ np.log(means), influence, group.overlap)


def _splits_same_rows(group: Sweep, key: str) -> bool:
    """Whether n falls as K grows, as it does when n=0 deals out all the rows."""
    if key != "K" or "n" not in group.runs:
        return False
    totals = group.runs.groupby("K")["train_rows"].mean() if "train_rows" in group.runs else []
    all_rows = len(totals) > 1 and not group.runs["n"].any() and max(totals) < 1.02 * min(totals)
    return bool(all_rows or group.runs["n"].nunique() > 1)


def slopes(sweep: Sweep) -> pd.DataFrame:
    """Return every figure's log-log slope in K and in n, beside the predicted one."""
    rows = []
    for key in (key for key in ("K", "n") if key in sweep.keys):
        for others, group in sweep.holding_all_but(key):
            for figure in sweep.figures:
                if figure in FIGURES[1:] and (law := fit(group, key, figure)):
                    found, predicted = law.slope, PREDICTED_SLOPES.get(figure, {}).get(key, np.nan)
                    if _splits_same_rows(group, key):
                        predicted = np.nan
                    rows.append(
                        {"figure": figure, "in": key, "at": label(others), "slope": found.mean}
                        | {"low": found.low, "high": found.high, "predicted": predicted}
                    )
    return pd.DataFrame(rows)


def advise_growth(sweep: Sweep, gap: float | None = None) -> list[str]:
    """Answer 'more clients, or more rows from each?' and 'how many clients for this gap?'."""
    if gap is not None and not (0 < gap < np.inf and "K" in sweep.keys):
        raise InputError(f"A gap of {gap} needs to be above 0, and a study that swept K.")
    answers = []
    for others, group in sweep.holding_all_but("K", "n") if {"K", "n"} & set(sweep.keys) else ():
        # Along each key with the other at its largest, since growth would start from there.
        edges = {
            key: _at_largest(group, other)
            for key, other in (("K", "n"), ("n", "K"))
            if key in sweep.keys
        }
        texts = [_compare(edges, next(f for f in _RISKS if f in sweep.figures))]
        if gap is not None:
            texts.append(
                _clients_for(edges["K"], next(f for f in _GAPS if f in sweep.figures), gap)
            )
        answers += [f"At {label(others)}: {text}" if others else text for text in texts]
    return answers


def _at_largest(group: Sweep, key: str) -> Sweep:
    if key not in group.keys:
        return group
    return max(group.split([key]), key=lambda pair: pair[0][key])[1]


def _compare(edges: dict[str, Sweep], figure: str) -> str:
    name = figure.replace("_", " ")
    laws = {key: law for key, group in edges.items() if (law := fit(group, key, figure))}
    if not laws:
        return (
            f"No power law can be fitted to the {name}. That needs two sizes other than n=0 with "
            "a finished trial in common, and means above 0."
        )

    def factor(slope: Estimate) -> str:
        ends = f" ({2**slope.low:.2f} to {2**slope.high:.2f})" if slope.trials > 1 else ""
        return f"{2**slope.mean:.2f}{ends}"

    def change(key: str) -> str:
        if _splits_same_rows(edges[key], key):
            return "splitting the same rows among twice the clients"
        return f"doubling {key}"

    effects = " and ".join(
        f"{change(key)} multiplies it by {factor(law.slope)}" for key, law in laws.items()
    )
    text = f"For the {name}, {effects}; beyond the sizes tried this is extrapolated."
    if len(laws) < 2:
        return f"{text} Sweep K and two values of n above 0 to compare more clients with more rows."
    K, n = laws["K"], laws["n"]
    pulls = (K.influence["slope"] - n.influence["slope"]).to_numpy()
    sign = estimate(K.line[1] - n.line[1] + pulls, max(K.overlap, n.overlap)).sign
    verdicts = {-1: "More clients help more.", 1: "More rows from each help more."}
    verdicts[0] = "These trials cannot tell whether more clients or more rows help more."
    return f"{verdicts[sign]} {text}"


def _clients_for(group: Sweep, figure: str, gap: float) -> str:
    name = figure.replace("_", " ")
    if _splits_same_rows(group, "K"):
        return "n falls as K grows in this study, so no K can be named for a gap. Set n."
    law = fit(group, "K", figure)
    if law is None or law.slope.sign != -1:
        return (
            f"The {name} is not shown to fall with K as a power law, so no K can be named for "
            f"{gap:g}."
        )
    size = law.log_size_for(gap)
    K, low, high = (
        math.ceil(math.exp(min(value, 40))) for value in (size.mean, size.low, size.high)
    )
    tried = f"K={law.sizes.min():.0f} to {law.sizes.max():.0f}"
    reach = "within" if law.sizes.min() <= K <= law.sizes.max() else "extrapolated from"
    return (
        f"About K={K:,} clients ({low:,} to {high:,}) bring the {name} to {gap:g}; {reach} the "
        f"{tried} tried."
    )
