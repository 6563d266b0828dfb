"""Means and paired differences over trials, with 95% intervals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.errors import InputError, listing, suggest
from clients.protocol.specs import Array
from clients.protocol.targets import CLASSES, Target

FIGURES = (
    "empirical_risk", "population_risk", "generalization_error", "unseen_risk", "participation_gap",
    "worst_tenth_risk", "excess_risk", "semi_excess_risk",
)  # fmt: skip
GROUPS = ("empirical", "population", "unseen")
PERCENTILES = (5, 25, 50, 75, 95)
CONTRASTS = ("personalisation_gain", "membership")
"""Further figures that belong to no single set of rows."""
_GAPS = ("generalization_error", "participation_gap", "personalisation_gain")
_SCORED_ON = {
    "population_risk": ("population",),
    "generalization_error": ("population",),
    "unseen_risk": ("unseen",),
    "participation_gap": ("unseen", "population"),
}


@dataclass(frozen=True)
class Estimate:
    """A mean over trials and its 95% interval, whose ends are NaN if there is none."""

    mean: float
    low: float
    high: float
    trials: int

    @property
    def sign(self) -> int:
        """1 or -1 if the interval excludes zero, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    @property
    def reach(self) -> float:
        """How far the interval extends from the mean, on the side where it was not cut."""
        return float(np.fmax(self.high - self.mean, self.mean - self.low))

    @property
    def is_symmetric(self) -> bool:
        """Whether the interval was not cut, and so can be written with ±."""
        return not abs(self.high + self.low - 2 * self.mean) > 1e-6 * self.reach + 1e-12

    def within(self, lowest: float, highest: float) -> "Estimate":
        """Cut the interval where it leaves the values that the figure can have."""
        low, high = np.clip([self.low, self.high], min(lowest, self.mean), max(highest, self.mean))
        return replace(self, low=float(low), high=float(high))

    def __neg__(self) -> "Estimate":
        return Estimate(-self.mean, -self.high, -self.low, self.trials)

    def widened(self, variance: float) -> "Estimate":
        """Allow for a further, independent variance that the trials cannot show."""
        half = math.hypot(self.high - self.mean, special.ndtri(0.975) * math.sqrt(variance))
        return replace(self, low=self.mean - half, high=self.mean + half)

    def __str__(self) -> str:
        if np.isnan(self.high):
            return number(self.mean)
        if self.is_symmetric:
            return f"{number(self.mean, self.reach)} ± {number(self.reach, self.reach)}"
        mean, low, high = (number(value, self.reach) for value in (self.mean, self.low, self.high))
        return f"{mean} ({low} to {high})"


def number(value: float, precision: float | None = None) -> str:
    """Write a figure to four decimals or two to five digits; or to two digits of `precision`."""
    if np.isnan(value):
        return "–"
    size = abs(precision or value)
    if abs(value) >= 1e9 or 1e-12 < max(size, abs(value)) < 1e-6:
        return f"{value:.3g}"
    power = math.floor(math.log10(size)) if size > 1e-12 else 0
    if precision and precision > 1e-12:
        decimals = min(1 - power, 7)
    else:
        decimals = max(4 - power, 0) if power > 0 else min(max(4, 1 - power), 7)
    return f"{round(value, decimals) + 0.0:.{max(decimals, 0)}f}"


def standard_error(values: Array, overlap: float = 0.0) -> Any:
    """Return the standard error of the mean along the first axis.

    `overlap` is held-out rows over training rows, for Nadeau and Bengio's correction (Machine
    Learning 52, 2003) of trials that split the same rows; 0 leaves it out.
    """
    return np.std(values, axis=0, ddof=1) * np.sqrt(1 / len(values) + overlap)


def t_quantile(trials: int, tail: float) -> float:
    """Return the value that Student's t exceeds with probability `tail`."""
    return float(special.stdtrit(trials - 1, 1 - tail))


def estimate(values: Array, overlap: float = 0.0, among: int = 1) -> Estimate:
    """Return the mean and Student interval of one value a trial, leaving out NaN.

    `among` such intervals hold all at once, by Bonferroni's correction.
    """
    values = values[~np.isnan(values)]
    mean = float(values.mean()) if len(values) else np.nan
    if len(values) < 2:
        return Estimate(mean, np.nan, np.nan, len(values))
    half = t_quantile(len(values), 0.025 / among) * float(standard_error(values, overlap))
    return Estimate(mean, mean - half, mean + half, len(values))


@dataclass(frozen=True)
class Sweep:
    """A table of runs and its swept keys. The unit is the trial: its repeats are averaged first.

    A plug-in's own key has no value in the runs of other plug-ins. `built_in_losses` marks a study
    whose `loss` and `margin_loss` are FedGen's own, which are in the tables but not reported.
    `limits` has the lowest and highest value of 'risk' and of each further measure.
    """

    runs: pd.DataFrame
    keys: tuple[str, ...]
    corrected: bool = False
    target: Target = CLASSES
    built_in_losses: bool = True
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def limits_of(self, figure: str) -> tuple[float, float]:
        """Return the lowest and the highest value that a column of the tables can have."""
        group, _, rest = figure.partition("_")
        measure = rest if group in GROUPS else figure
        is_gap = any(gap in figure for gap in _GAPS)
        if measure not in self.limits and (is_gap or "risk" in measure.split("_")):
            measure = "risk"
        lowest, highest = self.limits.get(measure, (-math.inf, math.inf))
        return (lowest - highest, highest - lowest) if is_gap else (lowest, highest)

    @property
    def figures(self) -> list[str]:
        """The risks and gaps that these runs have, then their metrics and further losses."""
        measured = [c.removeprefix("population_") for c in self.runs if c.startswith("population_")]
        unreported = ("fixed_rows", *(("loss", "margin_loss") if self.built_in_losses else ()))
        further = [n for n in measured if n.partition("_")[0] != "risk" and n not in unreported]
        names = [*FIGURES, *(f"{g}_{n}" for n in further for g in GROUPS), *CONTRASTS]
        return [name for name in names if name in self.runs and self.runs[name].notna().any()]

    @property
    def main_figures(self) -> list[str]:
        """The risks and gaps, and the further measures on held-out rows only."""
        return [
            f for f in self.figures if f in FIGURES or not f.startswith(("empirical", "unseen"))
        ]

    @cached_property
    def overlap(self) -> float:
        """See `standard_error`."""
        if not self.corrected or "train_rows" not in self.runs:
            return 0.0
        return float(np.nan_to_num((self.runs["held_out_rows"] / self.runs["train_rows"]).mean()))

    def split(self, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], "Sweep"]]:
        """Yield each combination of these keys' values, in the study's order, with its runs."""
        rest = tuple(key for key in self.keys if key not in keys)
        if not keys:
            yield {}, self
            return
        for values, runs in self.runs.groupby(list(keys), sort=False, dropna=False):
            labels = {key: _plain(v) for key, v in zip(keys, values, strict=True) if pd.notna(v)}
            if labels:
                yield labels, replace(self, runs=runs, keys=rest)

    def holding_all_but(self, *keys: str) -> Iterator[tuple[dict[str, Any], "Sweep"]]:
        """Split by the other swept keys, where these keys have values.

        Runs that lack a plug-in's own key join each of its values, so that FedAvg is compared
        with the plug-in at each of them.
        """
        held = [key for key in self.keys if key not in keys]
        own = [key for key in held if self.runs[key].isna().any()]
        varied = self.runs.dropna(subset=[key for key in keys if key in self.keys])
        for labels, group in replace(self, runs=varied).split([k for k in held if k not in own]):
            runs, rest = group.runs, tuple(key for key in group.keys if key not in own)
            choices = {key: runs[key].dropna().unique() for key in own if runs[key].notna().any()}
            for values in product(*choices.values()):
                chosen, fits = dict(zip(choices, map(_plain, values), strict=True)), runs
                for key, value in chosen.items():
                    fits = fits[(fits[key] == value) | fits[key].isna()]
                yield labels | chosen, replace(group, runs=fits, keys=rest)

    def value_of(self, column: str) -> Any:
        """Return what all these runs have in a column; None if they differ, as after tuning."""
        return _plain(self.runs[column].iloc[0]) if self.runs[column].nunique() == 1 else None

    def by_trial(self, figure: str) -> "pd.Series[float]":
        """Return a figure for each trial; NaN if any of its runs diverged."""
        if figure not in self.runs:
            raise InputError(
                f"runs.csv has no column {figure!r}.{suggest(figure, self.runs.columns)}"
            )
        if self._single_trials is not None:  # grouping would take most of a learning curve's time
            return pd.Series(self.runs[figure].to_numpy(float), self._single_trials, name=figure)
        return self.runs.groupby("trial")[figure].mean(skipna=False)

    @cached_property
    def _single_trials(self) -> "pd.Index[int] | None":
        """The trials, if they are in order and each has one run."""
        trials = pd.Index(self.runs["trial"])
        return trials if trials.is_monotonic_increasing and trials.is_unique else None

    def estimate(self, figure: str) -> Estimate:
        """Return the mean of a figure over all these runs."""
        return self.kept_in_range(self._uncut_estimate(figure), figure)

    def kept_in_range(self, found: Estimate, figure: str) -> Estimate:
        """Cut an interval to the values that a figure can have.

        Where rows are a sample, trials that all end at a limit show no certainty, and no interval.
        """
        limits = self.limits_of(figure)
        if self.corrected and found.reach == 0 and found.mean in limits:
            return replace(found, low=np.nan, high=np.nan)
        return found.within(*limits)

    def _uncut_estimate(self, figure: str) -> Estimate:
        found = estimate(self.by_trial(figure).to_numpy(float), self.overlap)
        if f"{figure}_margin" in self.runs:  # one run of another app brings its own interval
            margin = float(self.runs[f"{figure}_margin"].iloc[0])
            return replace(found, low=found.mean - margin, high=found.mean + margin)
        groups = _SCORED_ON.get(figure, ()) if self.corrected else ()
        variance = sum(map(self._variance_of_fixed_rows, groups))
        if self.corrected and f"{figure}_se" in self.runs:  # a metric on named unseen clients
            turns = self.runs["left_out"].nunique() if "left_out" in self.runs else 1
            variance = float(np.nan_to_num((self.runs[f"{figure}_se"] ** 2).mean())) / turns
        if variance:
            return found.widened(variance)
        return found

    def _variance_of_fixed_rows(self, group: str) -> float:
        """Return the binomial variance of a 0-1 risk on rows that all trials share, or else 0.

        Trials cannot show it, and so neither can Nadeau and Bengio's correction.
        """
        if (column := f"{group}_fixed_rows") not in self.runs or self.target is not CLASSES:
            return 0.0
        runs = self.runs.dropna(subset=column)
        rows = runs[column]
        risk = (runs[f"{group}_risk"] * rows + 1) / (rows + 2)  # so that no errors is not no doubt
        turns = runs["left_out"].nunique() if group == "unseen" and "left_out" in runs else 1
        return float((risk * (1 - risk) / rows).mean() / turns) if len(runs) else 0.0

    def on_one_measure(self, key: str) -> "Sweep":
        """Return runs whose figures mean the same under all values of a key."""
        if key != "weights":
            return self
        plain = {f: self.runs[c] for f in self.figures if (c := f"{f}_unweighted") in self.runs}
        return replace(self, runs=self.runs.assign(**plain))

    def minus(self, other: "Sweep", figure: str, among: int = 1) -> Estimate:
        """Return the paired difference from other runs of the same trials."""
        difference = self.by_trial(figure) - other.by_trial(figure)
        found = estimate(difference.to_numpy(float), max(self.overlap, other.overlap), among)
        return self.as_difference(found, figure)

    def as_difference(self, found: Estimate, figure: str) -> Estimate:
        """Cut an interval to the values that a difference in this figure can have."""
        lowest, highest = self.limits_of(figure)
        return found.within(lowest - highest, highest - lowest)

    def means(self, figures: Sequence[str] = ()) -> pd.DataFrame:
        """Return a row for each setting: each figure, and `_low` and `_high` for its interval."""
        rows = []
        for labels, setting in self.split(self.keys):
            row = {key: setting.value_of(key) for key in ("K", "n", "R")}
            row |= dict.fromkeys(key for key in self.keys if key not in row) | labels
            for figure in figures or self.figures:
                found = setting.estimate(figure)
                row |= {
                    figure: found.mean,
                    f"{figure}_low": found.low,
                    f"{figure}_high": found.high,
                }
            if "guess_risk" in setting.runs and not figures:
                row["guess_risk"] = float(setting.runs["guess_risk"].mean())
            diverged = int(setting.runs["population_risk"].isna().sum())
            megabytes = float(setting.runs["bytes_sent"].mean()) / 1e6
            trials = int(setting.by_trial("population_risk").count())
            row["rounds"] = setting.value_of("rounds")
            rows.append(row | {"megabytes": megabytes, "trials": trials, "diverged": diverged})
        return pd.DataFrame(rows)

    def differences(
        self, key: str, versus: object = None, figures: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Return each value of a swept key less `versus` (by default its first), trial by trial."""
        key = key.replace("-", "_")
        if key not in self.keys:
            raise InputError(
                f"{key} was not swept. This study swept {listing(self.keys) or 'nothing'}."
            )
        rows, unset = [], dict.fromkeys(other for other in self.keys if other != key)
        for others, group in self.on_one_measure(key).holding_all_but(key):
            settings = {labels[key]: setting for labels, setting in group.split([key])}
            base = next(iter(settings)) if versus is None else versus
            if base not in settings:
                raise InputError(
                    f"{key}={base!r} is not in this study. Choose among {listing(settings)}."
                )
            for value, setting in settings.items():
                for figure in (figures or self.figures) if value != base else ():
                    found = setting.minus(settings[base], figure)
                    rows.append(
                        unset
                        | others
                        | {key: value, "versus": base, "figure": figure}
                        | vars(found)
                    )
        return pd.DataFrame(rows)


def in_setting(table: pd.DataFrame, labels: dict[str, Any]) -> pd.DataFrame:
    """Return the rows of a table that have these values of the swept keys."""
    for key, value in labels.items():
        table = table if value is None else table[table[key] == value]
    return table


def label(values: dict[str, Any]) -> str:
    """Write keys and values as they are typed."""
    return ", ".join(
        f"{key.replace('_', '-')}={f'{value:g}' if isinstance(value, float) else value}"
        for key, value in values.items()
        if pd.notna(value)
    )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
