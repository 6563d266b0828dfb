"""What a study claims of its saved model, as records. `report/claims.py` words them.

Which bound leads follows from the keys alone. Taking the smallest would cost a share of delta.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from clients.protocol.data import Repeats
from fedgen_flwr.analysis.advice import fewest_rounds
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.evidence import values

_LEADING = ("holdout", "checkpoint")
_PROBLEM_KEYS = (
    "seed", "dimension", "spread", "label_noise", "tail", "partition", "alpha", "population",
    "weights", "noisy_clients", "input_noise", "classes_per_client", "drift",
)  # fmt: skip
"""Keys that change the data or the measure, so that a lower risk is no better model."""


@dataclass(frozen=True)
class Scope:
    """What a run's risks are about: whose model, on which rows of which clients, weighted how.

    Attributes:
        clients, trained: How many the run has, and how many of them were ever drawn.
        covers_all: Whether those that were never drawn are in the population risk.
        weighting: 'equal' or 'size'; '' where the clients are alike in size or there is one.
        personal: Whether each client scores a model of its own.
        repeats: The signs that the rows are not independent.
        distinct: Whether copies of a row count once.
        group_column: If set, each of its values counts as one row does otherwise.
    """

    clients: int
    trained: int
    covers_all: bool
    weighting: Literal["", "equal", "size"]
    personal: bool
    repeats: Repeats
    distinct: bool
    group_column: str


@dataclass(frozen=True)
class Claim:
    """A leading bound on the saved model.

    Attributes:
        value: It holds with `confidence`, although the model was picked among so many runs.
        measured: The model's own risk on the rows that the bound rests on.
        guess_risk: The constant guess's error rate on the same rows; NaN if there is none.
    """

    value: float
    confidence: float
    about: About
    scope: Scope
    picked_among: int
    measured: float
    guess_risk: float


def chosen_setting(results: StoredStudy) -> tuple[dict[str, Any], Sweep]:
    """Return the advised rounds, under the other keys' values with the lowest population risk."""
    sweep = results.sweep
    settings = [s for s in sweep.split(sweep.keys) if s[1].runs["population_risk"].notna().any()]
    problem = {key: settings[0][0][key] for key in _first_valued(results)}
    settings = [setting for setting in settings if problem.items() <= setting[0].items()]
    advised = [found.setting | found.choice for found in fewest_rounds(sweep)]
    candidates = [setting for setting in settings if setting[0] in advised] or settings

    def merit(setting: tuple[dict[str, Any], Sweep]) -> tuple[int, float]:
        risks = setting[1].runs["population_risk"]
        return risks.isna().sum(), risks.mean()  # those that survive a divergence look too good

    return min(candidates, key=merit)


def _first_valued(results: StoredStudy) -> list[str]:
    """Return the swept keys of which the saved model has the first value, whatever the results."""
    keys = (*_PROBLEM_KEYS, "epsilon") if results.is_private else _PROBLEM_KEYS
    return [key for key in results.sweep.keys if key in keys]


def is_picked(results: StoredStudy) -> bool:
    """Whether a guarantee must allow for a choice among the settings."""
    return bool(set(results.sweep.keys) - ({"epsilon"} if results.is_private else set()))


def is_picked_without_noise(results: StoredStudy, run: int) -> bool:
    """Whether the saved model follows from risks on rows that also train, and so has no ε."""
    is_first = run == results.runs["run"].iloc[0]  # or else an earlier one has diverged
    if results.holds_nothing_out:
        return False
    return len(_first_valued(results)) < len(results.sweep.keys) or not is_first


def chosen_run(setting: Sweep) -> "pd.Series[Any]":
    """Return a setting's first finished run: not its luckiest, whose risk would flatter it."""
    return setting.runs.dropna(subset="population_risk").iloc[0]


def scope_of(results: StoredStudy, row: "pd.Series[Any]") -> Scope:
    """Work out a run's scope from what it did, and not from what its keys say."""
    own = results.clients[results.clients["run"] == row["run"]].query("role == 'participant'")
    repeats = Repeats(**results.summary.get("repeats", {}))
    weighting: Literal["", "equal", "size"] = "equal" if len(own) > 1 else ""
    trained, covers_all, distinct = len(own), True, False
    if not results.foreign:
        distinct = bool(repeats.copies) and not repeats.are_kept
        deal = results.card(row["run"]).trained_on[-1].deal
        if deal.partition in ("iid", "dirichlet"):
            weighting = ""
        elif weighting and results.value_in(row, "weights") == "size" and not deal.n:
            weighting = "size"
        trained = min(int((own["train_rows"] > 0).sum() + row["lost_clients"]), len(own))
        omits_undrawn = deal.population == "test" or results.summary.get("omits_undrawn_clients")
        covers_all = trained == len(own) or not omits_undrawn
    personal = bool(results.foreign.get("personal"))
    groups = results.config.get("group-column", "")
    return Scope(len(own), trained, covers_all, weighting, personal, repeats, distinct, groups)


def certificates_of(results: StoredStudy, run: int) -> pd.DataFrame:
    """Return a run's certificates, with `if_picked`: the bound at delta / the number of runs."""
    table = results.certificates
    if (table := table[table["run"] == run]).empty:
        return pd.DataFrame()
    corrected = values(table, results.config["delta"] / len(results.runs))
    return table.assign(if_picked=np.where(table["method"] == "fixed", np.nan, corrected))


def leading_claims(results: StoredStudy, row: "pd.Series[Any]", scope: Scope) -> list[Claim]:
    """Return what is certified of a run's model for its own clients, and for a new one."""
    picked = is_picked(results)
    among, claims = len(results.runs) if picked else 1, []
    for bound in certificates_of(results, row["run"]).to_dict("records"):
        if bound["name"] not in (*_LEADING, "new-client-mean"):
            continue
        about = About.in_row(bound)
        guess = row.get(about.guess_column, np.nan)
        value = bound["if_picked" if picked else "value"]
        claims.append(
            Claim(value, bound["confidence"], about, scope, among, bound["empirical"], guess)
        )
    return claims


def why_none(results: StoredStudy, run: int) -> str:
    """Return the reason for which a run's leading bound is withheld, if it is."""
    rows = (row for row in results.withheld.to_dict("records") if row["run"] == run)
    return next((row["reason"] for row in rows if row["name"] in ("all", *_LEADING)), "")
