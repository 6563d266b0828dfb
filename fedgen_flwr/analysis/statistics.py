"""Means and paired differences over trials, with 95% intervals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError, listing, suggest
from clients.protocol.model import CLASSES, Target
from clients.protocol.run import REPORTED, RowSet
from clients.protocol.standard_errors import units_of_a_share
from clients.protocol.statistic import Limits
from fedgen_flwr.analysis.intervals import (
    Estimate,
    as_columns,
    estimate,
    of_trained_models,
    paired_floor,
    typical_error,
)
from fedgen_flwr.analysis.meanings import (
    BUILT_IN_LOSSES,
    CONTRASTS,
    FIGURES,
    GAPS,
    SOUND,
    TO_NEW_CLIENTS,
    USUAL,
    WORST_TENTH,
    Meaning,
)
from fedgen_flwr.analysis.new_clients import NewClients

Labels: TypeAlias = dict[str, Any]
"""The values of some swept keys."""
Labelled: TypeAlias = tuple[Labels, "Sweep"]
"""Such values, and the runs that have them."""


@dataclass(frozen=True)
class Sweep:
    """A table of runs and its swept keys. The unit is the trial: its repeats are averaged first.

    A plug-in's own key has no value in the runs of other plug-ins. `built_in_losses` marks a study
    whose `loss` and `margin_loss` are FedGen's own, which are in the tables but not reported.
    If intervals are `corrected`, the rows are a sample, and so are the study's `unseen` clients.
    """

    runs: pd.DataFrame
    keys: tuple[str, ...]
    corrected: bool = False
    target: Target = CLASSES
    built_in_losses: bool = True
    meanings: Mapping[str, Meaning] = field(default_factory=lambda: USUAL)
    unseen: NewClients | None = None

    @cached_property
    def new_clients(self) -> NewClients | None:
        """The unseen clients of these runs, if they are a sample of clients."""
        return self.unseen and self.unseen.in_runs(self.runs)

    @property
    def has_intervals(self) -> bool:
        """Whether the rows or the trials give its risks an interval."""
        return self.corrected or self.runs["trial"].nunique() > 1

    @property
    def finished(self) -> pd.DataFrame:
        """The runs that did not diverge."""
        return self.runs.dropna(subset="population_risk")

    @property
    def diverged(self) -> int:
        """How many runs diverged."""
        return int(self.runs["population_risk"].isna().sum())

    def meaning(self, figure: str) -> Meaning:
        """Return what a column of the tables means; nothing, if it holds no figure."""
        return self.meanings.get(figure, Meaning())

    @property
    def figures(self) -> list[str]:
        """The risks and gaps that these runs have, then their metrics and further losses."""
        unreported = ("", "risk", *(BUILT_IN_LOSSES if self.built_in_losses else ()))
        further = [
            name
            for name, meaning in self.meanings.items()
            if meaning.rows in REPORTED
            and meaning.measure not in unreported
            and f"{RowSet.HELD_OUT}_{meaning.measure}" in self.runs
        ]
        names = [*FIGURES, *further, *CONTRASTS]
        return [name for name in names if name in self.runs and self.runs[name].notna().any()]

    @property
    def main_figures(self) -> list[str]:
        """The risks and gaps, and the further measures on held-out rows only."""
        others = (RowSet.TRAINED, RowSet.UNSEEN)
        return [f for f in self.figures if f in FIGURES or self.meaning(f).rows not in others]

    @cached_property
    def overlap(self) -> float:
        """See `intervals.estimate`."""
        if not self.corrected or "train_rows" not in self.runs:
            return 0.0
        return float(np.nan_to_num((self.runs["held_out_rows"] / self.runs["train_rows"]).mean()))

    def split(self, keys: Sequence[str]) -> Iterator[Labelled]:
        """Yield each combination of these keys' values, in the study's order, with its runs."""
        rest = tuple(key for key in self.keys if key not in keys)
        if not keys:
            yield {}, self
            return
        for values, runs in self.runs.groupby(list(keys), sort=False, dropna=False):
            labels = {key: _plain(v) for key, v in zip(keys, values, strict=True) if pd.notna(v)}
            if labels:
                yield labels, replace(self, runs=runs, keys=rest)

    @property
    def settings(self) -> list[Labelled]:
        """Each combination of all the swept keys' values, with its runs."""
        return list(self.split(self.keys))

    def by(self, key: str) -> dict[Any, "Sweep"]:
        """Return the runs at each value of one key, in the study's order."""
        return {labels[key]: runs for labels, runs in self.split([key])}

    def holding_all_but(self, *keys: str) -> Iterator[Labelled]:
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
        trials = self.runs.groupby("trial")
        # A small client that is left out in turn may lack a metric that the others have.
        return trials[figure].mean().where(trials["population_risk"].mean(skipna=False).notna())

    @cached_property
    def _single_trials(self) -> "pd.Index[int] | None":
        """The trials, if they are in order and each has one run."""
        trials = pd.Index(self.runs["trial"])
        return trials if trials.is_monotonic_increasing and trials.is_unique else None

    def estimate(self, figure: str) -> Estimate:
        """Return the mean of a figure over all these runs."""
        values = self.by_trial(figure).to_numpy(float)
        basis = _basis(figure)
        if figure == "personalisation_gain":
            found = self._paired(values, figure)
        elif not self.corrected or basis == figure:
            found = self._level(values, figure)
        elif figure in TO_NEW_CLIENTS:
            found = self.estimate(basis).less(self.estimate(GAPS[figure][1]))
        else:  # the trained models' risk on their training rows is known
            found = self.estimate(basis).moved_to(estimate(values).mean)
        return found.within(*self.meaning(figure).limits)

    def _level(self, values: Array, figure: str) -> Estimate:
        error, (measure, rows, limits, *_) = self.error_of(figure), self.meaning(figure)
        if rows == RowSet.UNSEEN and figure not in GAPS and self.new_clients:
            other_rows = self.runs.filter(["train_rows", "held_out_rows"]).mean().sum()
            return self.new_clients.level(values, measure, error, other_rows, limits)
        return self.level(values, error, self.share_scored(figure), limits)

    def level(self, values: Array, error: float, share: float, limits: Limits) -> Estimate:
        """Return the mean of one value a trial. `intervals.of_trained_models` has the arguments."""
        if not self.corrected:
            found = estimate(values, floor=error**2 * (1 - share))
        elif error > 0 or share == 1:  # trials on the same rows show nothing of other rows
            found = of_trained_models(values, error, share, limits)
        else:
            found = estimate(values, self.overlap)
        return found.within(*limits)

    def error_of(self, figure: str) -> float:
        """Return the standard error that one run's rows give a figure; NaN if none is known."""
        return typical_error(self.runs, _basis(figure), self.meaning(figure).rows)

    def share_scored(self, figure: str) -> float:
        """Return the part of the rows that a trial measures a figure on; 1 if always the same."""
        rows = self.meaning(figure).rows
        rows = RowSet.HELD_OUT if rows == SOUND else rows
        is_fixed = f"{rows}_fixed_rows" in self.runs or rows == WORST_TENTH
        if is_fixed or "train_rows" not in self.runs:
            return 1.0
        return 1 - self._held_share if rows == RowSet.TRAINED else self._held_share

    @cached_property
    def _held_share(self) -> float:
        held, trained = self.runs["held_out_rows"].mean(), self.runs["train_rows"].mean()
        return float(held / (held + trained))

    def least_variance(self, figure: str) -> float:
        """Return the variance over trials that the scored rows alone give a figure, or NaN."""
        return self.error_of(figure) ** 2 * (1 - self.share_scored(figure))

    def units_of(self, figure: str) -> float:
        """Return on how many rows or groups a rate is measured; infinity for any other figure."""
        basis, error = _basis(figure), self.error_of(figure)
        if self.meaning(basis).is_share and self.meaning(basis).limits == (0, 1) and error > 0:
            return units_of_a_share(float(self.runs[basis].mean()), error)
        return math.inf

    def _paired(self, differences: Array, figure: str, among: int = 1) -> Estimate:
        floor = float(paired_floor(estimate(differences).mean, self.units_of(figure)))
        return estimate(differences, self.overlap, among, floor)

    def on_one_measure(self, key: str) -> "Sweep":
        """Return runs whose figures mean the same under all values of a key."""
        if key != "weights":
            return self
        plain = {f: self.runs[c] for f in self.figures if (c := f"{f}_unweighted") in self.runs}
        return replace(self, runs=self.runs.assign(**plain))

    def minus(self, other: "Sweep", figure: str, among: int = 1) -> Estimate:
        """Return the paired difference from other runs of the same trials."""
        difference = self.by_trial(figure) - other.by_trial(figure)
        vaguer = max(self, other, key=lambda runs: runs.overlap)
        found = vaguer._paired(difference.to_numpy(float), figure, among)
        measure, rows, *_ = self.meaning(figure)
        is_of_clients = rows == RowSet.UNSEEN and figure not in GAPS and found.trials > 1
        if is_of_clients and self.new_clients and other.new_clients:
            found = self.new_clients.widen_difference(found, other.new_clients, measure, among)
        return self.as_difference(found, figure)

    def as_difference(self, found: Estimate, figure: str) -> Estimate:
        """Cut an interval to the values that a difference in this figure can have."""
        lowest, highest = self.meaning(figure).limits
        return found.within(lowest - highest, highest - lowest)

    def means(self, figures: Sequence[str] = ()) -> pd.DataFrame:
        """Return a row for each setting: each figure, and `_low` and `_high` for its interval."""
        rows = []
        for labels, setting in self.settings:
            row = {key: setting.value_of(key) for key in ("K", "n", "R")}
            row |= dict.fromkeys(key for key in self.keys if key not in row) | labels
            row |= as_columns({name: setting.estimate(name) for name in figures or self.figures})
            if "guess_risk" in setting.runs and not figures:
                row["guess_risk"] = float(setting.runs["guess_risk"].mean())
            row["rounds"] = setting.value_of("rounds")
            row["megabytes"] = megabytes(setting)
            row["trials"] = int(setting.by_trial("population_risk").count())
            row["diverged"] = setting.diverged
            rows.append(row)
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
            settings = group.by(key)
            base = next(iter(settings)) if versus is None else versus
            if base not in settings:
                raise InputError(
                    f"{key}={base!r} is not in this study. Choose among {listing(settings)}."
                )
            reference = settings.pop(base)
            for (value, setting), figure in product(settings.items(), figures or self.figures):
                compared = {key: value, "versus": base, "figure": figure}
                rows.append(unset | others | compared | vars(setting.minus(reference, figure)))
        return pd.DataFrame(rows)


def megabytes(sweep: Sweep) -> float:
    """Return the mean traffic of these runs."""
    return float(sweep.runs["bytes_sent"].mean()) / 1e6


def _basis(figure: str) -> str:
    """Return the figure whose rows limit this one's precision: itself, unless it is a gap."""
    return GAPS[figure][0] if figure in GAPS else figure


def in_setting(table: pd.DataFrame, labels: Labels) -> pd.DataFrame:
    """Return the rows of a table that have these values of the swept keys."""
    for key, value in labels.items():
        table = table if value is None else table[table[key] == value]
    return table


def label(values: Labels) -> str:
    """Write keys and values as they are typed."""
    return ", ".join(
        f"{key.replace('_', '-')}={f'{value:g}' if isinstance(value, float) else value}"
        for key, value in values.items()
        if pd.notna(value)
    )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
