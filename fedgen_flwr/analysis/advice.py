"""How few rounds are enough? docs/results.md explains the rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.model import CLASSES
from fedgen_flwr.analysis.intervals import paired_floor, t_quantile
from fedgen_flwr.analysis.statistics import Labels, Sweep, label, megabytes
from fedgen_flwr.analysis.stored_study import StoredStudy

ROUND_KEYS = ("R", "passes")
_LEVEL = 0.05
"""How often advice may be wrong."""
_FOR_POWER = 0.84
"""So many further standard errors give a test 80% power."""
_FEWEST_TRIALS = 3
_MOST_TRIALS = 100_000


@dataclass(frozen=True)
class FewestRounds:
    """The fewest rounds whose population risk, with any price, is within `tolerance` of the best.

    Attributes:
        setting: The other swept keys, which this advice holds fixed.
        choice: R, and `passes` if it was swept. Unless `decided`, only what the means suggest.
        trials_needed: If undecided, about how many trials would decide; None if none would
            were the means and spreads so far the true ones.
        megabytes_saved: A run's traffic at the `most_rounds` tried, less that at the choice.
        unstable: How many values were not considered, because some of their runs diverged.
    """

    setting: Labels
    choice: Labels
    decided: bool
    tolerance: float
    population_risk: float
    megabytes: float
    megabytes_saved: float
    trials: int
    trials_needed: int | None
    most_rounds: Labels
    is_priced: bool
    unstable: int


def choose(
    costs: Array, tolerance: float, overlap: float = 0.0, floor: Array | float = 0.0
) -> tuple[int, bool, int | None]:
    """Judge `costs` [trials, candidates], whose candidates go from the fewest rounds to the most.

    `floor` [candidates, candidates] is the least variance of each paired difference.

    Returns:
        The first candidate whose mean is within `tolerance` of the best; whether the trials show
        that; and if not, how many would probably do so, were these means the true ones.
    """
    trials, count = costs.shape
    means = costs.mean(axis=0)
    choice = int(np.argmax(means <= means.min() + tolerance))
    if trials < _FEWEST_TRIALS:
        return choice, False, None
    excess = means[:, None] - means - tolerance
    differences = costs[:, :, None] - costs[:, None]
    spread = np.sqrt(np.maximum(differences.var(axis=0, ddof=1), floor))

    def shown(trials: int, power: float = 0.0) -> bool:
        errors = spread * np.sqrt(1 / trials + overlap)
        # Being good means beating every rival, which needs no correction. Being worse than any
        # one of them can happen by chance count - 1 times, so that level is divided among them.
        good = t_quantile(trials, _LEVEL / 2) + power
        worse = t_quantile(trials, _LEVEL / max(count - 1, 2)) + power
        rivals = np.arange(count) != choice
        is_good = (excess[choice] + good * errors[choice] <= 0)[rivals].all()
        return bool(is_good and (excess - worse * errors > 0).any(axis=1)[:choice].all())

    if shown(trials):
        return choice, True, None
    needed = trials
    while not shown(needed, _FOR_POWER) and needed <= _MOST_TRIALS:
        needed += max(1, needed // 10)
    return choice, False, needed if needed <= _MOST_TRIALS else None


def fewest_rounds(
    sweep: Sweep,
    tolerance: float | None = None,
    price_per_round: float = 0.0,
    price_per_megabyte: float = 0.0,
) -> list[FewestRounds]:
    """Return advice for each combination of the other swept keys. Prices are in units of risk."""
    for value in (tolerance or 0, price_per_round, price_per_megabyte):
        if not 0 <= value < np.inf:
            raise InputError(
                f"A tolerance or price of {value} is not allowed. Give a number from 0."
            )
    keys = [key for key in ROUND_KEYS if key in sweep.keys]
    prices = price_per_round, price_per_megabyte
    return list(first_good_enough(sweep, keys, "rounds", tolerance, prices)) if keys else []


def first_good_enough(
    sweep: Sweep,
    keys: list[str],
    ordered_by: str,
    tolerance: float | None,
    prices: tuple[float, float] = (0, 0),
) -> Iterator[FewestRounds]:
    """Choose the values of `keys` that are lowest in the column `ordered_by`, and near the best.

    `prices` are those of a round and of a megabyte. If the key is `epsilon`, `most_rounds` has the
    largest ε.
    """
    for setting, group in sweep.holding_all_but(*keys):
        tried = sorted(group.split(keys), key=lambda pair: pair[1].runs[ordered_by].iloc[0])
        stable = [pair for pair in tried if not pair[1].diverged]
        if not stable or len(tried) < 2:
            continue
        choices, candidates = zip(*stable, strict=True)
        risks = pd.concat([one.by_trial("population_risk") for one in candidates], axis=1).dropna()
        if risks.empty:
            continue
        rounds = [one.runs["rounds"].iloc[0] for one in candidates]
        traffic = [megabytes(one) for one in candidates]
        means, costs = risks.mean().to_numpy(), np.dot(prices, [rounds, traffic])
        default = 0.005 if sweep.target == CLASSES else 0.05 * means.min()
        allowed = default if tolerance is None else tolerance
        floor = paired_floor(means[:, None] - means, group.units_of("population_risk"))
        at, decided, needed = choose(risks.to_numpy() + costs, allowed, group.overlap, floor)
        yield FewestRounds(
            setting=setting,
            choice=choices[at],
            decided=decided,
            tolerance=float(allowed),
            population_risk=float(means[at]),
            megabytes=traffic[at],
            megabytes_saved=traffic[-1] - traffic[at],
            trials=len(risks),
            trials_needed=needed,
            most_rounds=choices[-1],
            is_priced=any(costs),
            unstable=len(tried) - len(stable),
        )


def picked_values(results: StoredStudy) -> Iterator[dict[str, Any]]:
    """Yield for each setting and tuned key how often each value was picked.

    `edge` is 'lowest' or 'highest' if most picks lie at that end, and a value beyond it exists.
    """
    for labels, setting in results.sweep.settings:
        for key in results.tuned:
            counts = setting.runs[key].value_counts().sort_index()
            if len(counts):  # or else it is another plug-in's key
                yield {
                    "setting": label(labels),
                    "key": key.replace("_", "-"),
                    "picks": list(zip(counts.index.tolist(), counts.tolist(), strict=True)),
                    "edge": _edge(counts, results.candidates[key].dropna()),
                }


def _edge(counts: "pd.Series[int]", grid: "pd.Series[Any]") -> str:
    if grid.dtype.kind not in "if":
        return ""
    least = 1 if grid.dtype.kind == "i" else 0
    if grid.min() > least and 2 * counts.get(grid.min(), 0) > counts.sum():
        return "lowest"
    return "highest" if 2 * counts.get(grid.max(), 0) > counts.sum() else ""
