"""What a study claims of its saved model, as records. `report/claims.py` words them.

Which bound leads follows from the keys alone. Taking the smallest would cost a share of delta.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedgen_flwr.analysis.advice import fewest_rounds
from fedgen_flwr.analysis.methods import baselines_by_kind
from fedgen_flwr.analysis.statistics import Labelled, Labels, Sweep
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.results.summary import Records

_LEADING = ("holdout", "checkpoint")
_PROBLEM_KEYS = (
    "seed", "dimension", "spread", "label_noise", "tail", "partition", "alpha", "population",
    "weights", "noisy_clients", "input_noise", "classes_per_client", "drift",
)  # fmt: skip
"""Keys that change the data or the measure, so that a lower risk is no better model."""


class Scope(NamedTuple):
    """Which clients a run's risks are about, and how they are weighted.

    Attributes:
        clients, trained: How many the run has, and how many of them were ever drawn.
        covers_all: Whether those that were never drawn are in the population risk.
        weighting: 'equal' or 'size'; '' where the clients are alike in size or there is one.
        faulty: How many misbehaved in the training.
    """

    clients: int
    trained: int
    covers_all: bool
    weighting: str
    faulty: int = 0


@dataclass(frozen=True)
class ChosenSetting:
    """The saved model's setting: its swept keys' values, and its runs as a `sweep`."""

    study: StoredStudy
    labels: Labels
    sweep: Sweep

    def rows_in(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of one of the study's tables that are about this setting's runs."""
        return table[table["run"].isin(self.sweep.runs["run"])]

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each run and client."""
        return self.rows_in(self.study.clients)

    @cached_property
    def baselines(self) -> dict[str, pd.DataFrame]:
        """The rows of baselines.csv for 'alone' and 'pooled', as far as there are any."""
        return baselines_by_kind(self.study.baselines, self.labels)


def chosen_setting(results: StoredStudy) -> ChosenSetting:
    """Return the advised rounds, under the other keys' values with the lowest population risk."""
    settings = [(labels, runs) for labels, runs in results.sweep.settings if len(runs.finished)]
    fixed = problem_keys(results)
    problem = {key: value for key, value in settings[0][0].items() if key in fixed}
    rivals = [(labels, runs) for labels, runs in settings if problem.items() <= labels.items()]
    advised = [found.setting | found.choice for found in fewest_rounds(results.sweep)]

    def demerit(setting: Labelled) -> tuple[bool, int, float]:
        labels, sweep = setting
        # The runs that survive a divergence look too good.
        return labels not in advised, sweep.diverged, sweep.runs["population_risk"].mean()

    return ChosenSetting(results, *min(rivals, key=demerit))


def problem_keys(results: StoredStudy) -> list[str]:
    """Return the swept keys that have no best value. The saved model has the first of each."""
    keys = [*_PROBLEM_KEYS, *results.summary.get("problem_keys", ())]
    if results.is_private:
        keys.append("epsilon")
    return [key for key in results.sweep.keys if key in keys]


def is_picked(results: StoredStudy) -> bool:
    """Whether a guarantee must allow for a choice among the settings."""
    return bool(set(results.sweep.keys) - ({"epsilon"} if results.is_private else set()))


def is_picked_without_noise(results: StoredStudy, run: int) -> bool:
    """Whether the saved model follows from risks on rows that also train, and so has no ε."""
    if results.holds_nothing_out:
        return False
    is_first = run == results.runs["run"].iloc[0]  # or else an earlier one has diverged
    return len(problem_keys(results)) < len(results.sweep.keys) or not is_first


def scope_of(results: StoredStudy, row: "pd.Series[Any]") -> Scope:
    """Work out a run's scope from what it did, and not from what its keys say."""
    own = results.clients[results.clients["run"] == row["run"]].query("role == 'participant'")
    weighting = "equal" if len(own) > 1 else ""
    if results.foreign:
        return Scope(len(own), len(own), covers_all=True, weighting=weighting)
    deal = results.card(row["run"]).trained_on[-1].deal
    if deal.partition in ("iid", "dirichlet"):
        weighting = ""
    elif weighting and results.value_in(row, "weights") == "size" and not deal.n:
        weighting = "size"
    trained = min(int((own["train_rows"] > 0).sum() + row["lost_clients"]), len(own))
    omits_undrawn = deal.population == "test" or results.summary.get("omits_undrawn_clients")
    covers_all, faulty = trained == len(own) or not omits_undrawn, own.filter(["is_faulty"])
    return Scope(len(own), trained, covers_all, weighting, int(faulty.sum().sum()))


def certificates_of(results: StoredStudy, run: int) -> pd.DataFrame:
    """Return a run's certificates, with `if_picked`: the bound at delta / the number of runs."""
    table = results.certificates
    if (table := table[table["run"] == run]).empty:
        return pd.DataFrame()
    corrected = values(table, results.config["delta"] / len(results.runs))
    return table.assign(if_picked=np.where(table["method"] == "fixed", np.nan, corrected))


def leading_bounds(results: StoredStudy, run: int) -> Records:
    """Return what is certified of a run's model for its own clients, and for a new one."""
    bounds = certificates_of(results, run).to_dict("records")
    return [bound for bound in bounds if bound["name"] in (*_LEADING, "new-client-mean")]


def why_none(withheld: Records) -> str:
    """Return why the leading bound is among a run's withheld ones; '' if it is not."""
    return next((row["reason"] for row in withheld if row["name"] in ("all", *_LEADING)), "")
