"""Which method is best, and is the difference real? One table, as a paper would print it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from clients.protocol.errors import InputError
from clients.protocol.run import REPORTED, RowSet
from fedgen_flwr.analysis.intervals import Estimate, as_columns, typical_error
from fedgen_flwr.analysis.meanings import SOME_CLIENTS, TO_NEW_CLIENTS
from fedgen_flwr.analysis.statistics import Labels, Sweep, in_setting, megabytes

METHOD_KEYS = ("strategy", "model", "local")
COMPARED = ("population_risk", "generalization_error", "unseen_risk")


class Method(NamedTuple):
    """A setting, and its paired differences from the first method under the same other keys."""

    labels: Labels
    runs: Sweep
    differences: dict[str, Estimate]


def as_served(sweep: Sweep) -> Sweep:
    """Return runs or rounds in which a personalised method has the risks of its clients' models.

    `global_risk` keeps the global model's. Its other figures would mislead there, and are NaN.
    """
    table = sweep.runs
    if "population_personal_risk" not in table or "global_risk" in table:
        return sweep
    is_personal = table["population_personal_risk"].notna()
    names = {
        f"{rows}_personal_risk{end}": f"{rows}_risk{end}"
        for rows in (*REPORTED, *SOME_CLIENTS)
        for end in ("", "_se")
    }
    own = table.filter(names).rename(columns=names)
    own["generalization_error"] = own["population_risk"] - own["empirical_risk"]
    of_global = {"population_risk": "global_risk", "population_risk_se": "global_risk_se"}
    own = own.join(table.filter(of_global).rename(columns=of_global))
    figures = [name for name, meaning in sweep.meanings.items() if meaning.rows]
    figures.remove("personalisation_gain")
    misleading = table.filter([*figures, *(f"{name}_se" for name in figures)]).columns
    served = table.assign(global_risk=np.nan, global_risk_se=np.nan)
    served.loc[is_personal, misleading] = np.nan
    served.loc[is_personal, own.columns] = own[is_personal]
    return replace(sweep, runs=served)


def method_key(sweep: Sweep) -> str | None:
    """Return the swept key whose values are methods, if there is one."""
    return next((key for key in METHOD_KEYS if key in sweep.keys), None)


def baselines_by_kind(table: pd.DataFrame, labels: Labels) -> dict[str, pd.DataFrame]:
    """Return one setting's rows of a table of baselines, for 'alone' and for 'pooled'."""
    return dict(list(in_setting(table, labels).groupby("baseline"))) if len(table) else {}


def compare_methods(sweep: Sweep) -> list[Method]:
    """Return every setting once. All the differences' intervals hold together, with 95%."""
    if not (key := method_key(sweep)):
        return []
    sweep = as_served(sweep)
    pairs: dict[object, tuple[Labels, Sweep, Sweep | None]] = {}
    for _, group in sweep.holding_all_but(key):
        methods = list(group.by(key).values())
        for runs in methods:
            versus = None if runs is methods[0] else methods[0]
            labels = {name: runs.value_of(name) for name in sweep.keys}
            pairs.setdefault(tuple(labels.values()), (labels, runs, versus))
    figures = [figure for figure in COMPARED if figure in sweep.figures]
    among = len(figures) * sum(versus is not None for _, _, versus in pairs.values())
    return [
        Method(labels, runs, {f: runs.minus(versus, f, among) for f in figures} if versus else {})
        for labels, runs, versus in pairs.values()
    ]


def rounds_to(sweep: Sweep, rounds: pd.DataFrame, target: float) -> pd.DataFrame:
    """Return for each setting when its runs' population risk was first at most `target`.

    `rounds` and `megabytes` are medians, in which a run that never got there counts as infinite.
    """
    if not 0 <= target < np.inf:
        raise InputError(f"A target of {target} is not allowed. Give a risk, such as 0.05.")
    rounds = as_served(replace(sweep, runs=rounds)).runs
    first = rounds[rounds["population_risk"] <= target].drop_duplicates("run").set_index("run")
    records = []
    for labels, setting in sweep.settings:
        reached = first.reindex(setting.runs["run"])[["round", "bytes_sent"]].astype(float)
        round_, sent = np.median(reached.fillna(np.inf), axis=0)
        figures = {
            "target": target,
            "rounds": round_,
            "megabytes": sent / 1e6,
            "reached": reached["round"].count(),
            "runs": len(reached),
        }
        records.append(dict.fromkeys(sweep.keys) | labels | figures)
    return pd.DataFrame(records)


def _usual_target(runs: list[pd.DataFrame]) -> float:
    """Return the highest final risk of a method that has not failed, given each method's runs.

    One has failed if a run diverged, or if it lacks a quarter of the best one's gain over guessing.
    """
    stable = [own for own in runs if own["population_risk"].notna().all()] or runs
    risks = np.array([own["population_risk"].mean() for own in stable])
    best, guess = np.nanmin(risks), pd.concat(runs).get("guess_risk", pd.Series([np.inf])).mean()
    return float(risks[risks <= best + max(guess - best, 0) / 4].max())


def methods_table(
    sweep: Sweep, rounds: pd.DataFrame, baselines: pd.DataFrame, target: float | None
) -> pd.DataFrame:
    """Return a row for each method.

    The default `target` is the highest `_usual_target` under any values of the other keys.
    """
    if not (methods := compare_methods(sweep)):
        return pd.DataFrame()
    if target is None:
        key = str(method_key(sweep))
        groups = (group.by(key).values() for _, group in as_served(sweep).holding_all_but(key))
        target = float(np.nanmax([_usual_target([one.runs for one in group]) for group in groups]))
    shown = [
        figure
        for figure in sweep.figures
        if sweep.meaning(figure).rows != RowSet.TRAINED and figure not in TO_NEW_CLIENTS
    ]
    if "population_personal_risk" in sweep.runs:
        shown.append("global_risk")
    records, limits = [], sweep.meaning("risk").limits
    for labels, runs, differences in methods:
        estimates = {figure: runs.estimate(figure) for figure in shown}
        estimates |= {f"{figure}_difference": found for figure, found in differences.items()}
        share = runs.share_scored("population_risk")
        for kind, rows in baselines_by_kind(baselines, labels).items():
            error = typical_error(rows, "risk")
            estimates[f"{kind}_risk"] = runs.level(rows["risk"].to_numpy(), error, share, limits)
        costs = {
            "rounds": runs.value_of("rounds"),
            "megabytes": megabytes(runs),
            "target": target,
            "rounds_to_target": rounds_to(replace(runs, keys=()), rounds, target)["rounds"][0],
            "trials": estimates["population_risk"].trials,
        }
        records.append(labels | as_columns(estimates) | costs)
    # The first method has no differences, so the columns go in the order of the fullest row.
    columns = pd.DataFrame(sorted(records, key=len)[::-1]).columns
    return pd.DataFrame(records)[columns]
