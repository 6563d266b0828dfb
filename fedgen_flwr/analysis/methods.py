"""Which method is best, and is the difference real? One table, as a paper would print it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.errors import InputError
from clients.protocol.run import REPORTED, RowSet
from fedgen_flwr.analysis.intervals import Estimate, typical_error
from fedgen_flwr.analysis.meanings import WORST_TENTH
from fedgen_flwr.analysis.statistics import Sweep, in_setting

METHOD_KEYS = ("strategy", "model", "local")
COMPARED = ("population_risk", "generalization_error", "unseen_risk")


@dataclass(frozen=True)
class Method:
    """A setting, and its paired differences from the first method under the same other keys."""

    labels: dict[str, Any]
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
        for rows in (*REPORTED, WORST_TENTH)
        for end in ("", "_se")
    }
    own = table.filter(names).rename(columns=names)
    own["generalization_error"] = own["population_risk"] - own["empirical_risk"]
    own["global_risk"] = table["population_risk"]
    figures = [name for name, meaning in sweep.meanings.items() if meaning.rows]
    figures.remove("personalisation_gain")
    served = table.assign(global_risk=np.nan)
    served.loc[
        is_personal, table.filter([*figures, *(f"{name}_se" for name in figures)]).columns
    ] = np.nan
    served.loc[is_personal, own.columns] = own[is_personal]
    return replace(sweep, runs=served)


def method_key(sweep: Sweep) -> str | None:
    """Return the swept key whose values are methods, if there is one."""
    return next((key for key in METHOD_KEYS if key in sweep.keys), None)


def compare_methods(sweep: Sweep) -> list[Method]:
    """Return every setting once. All the differences' intervals hold together, with 95%."""
    if not (key := method_key(sweep)):
        return []
    sweep = as_served(sweep)
    pairs: dict[object, tuple[dict[str, Any], Sweep, Sweep | None]] = {}
    for _, group in sweep.holding_all_but(key):
        first, *others = (runs for _, runs in group.split([key]))
        for runs, versus in [(first, None), *((other, first) for other in others)]:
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
    for labels, setting in sweep.split(sweep.keys):
        reached = first.reindex(setting.runs["run"])[["round", "bytes_sent"]].astype(float)
        round_, sent = np.median(reached.fillna(np.inf), axis=0)
        counts = {"reached": int(reached["round"].count()), "runs": len(reached)}
        records.append(
            dict.fromkeys(sweep.keys)
            | labels
            | {"target": target, "rounds": float(round_), "megabytes": float(sent) / 1e6}
            | counts
        )
    return pd.DataFrame(records)


def _usual_target(methods: list[Method]) -> float:
    """Return the highest final risk of a method that has not failed.

    One has failed if a run diverged, or if it lacks a quarter of the best one's gain over guessing.
    """
    runs = [method.runs.runs for method in methods]
    stable = [own for own in runs if own["population_risk"].notna().all()] or runs
    risks = np.array([own["population_risk"].mean() for own in stable])
    best, guess = np.nanmin(risks), pd.concat(runs).get("guess_risk", pd.Series([np.inf])).mean()
    return float(risks[risks <= best + max(guess - best, 0) / 4].max())


def methods_table(
    sweep: Sweep, rounds: pd.DataFrame, baselines: pd.DataFrame, target: float | None
) -> pd.DataFrame:
    """Return a row for each method. The default `target` is that of `_usual_target`."""
    methods, records = compare_methods(sweep), []
    if methods and target is None:
        target = _usual_target(methods)
    shown = [
        f
        for f in sweep.figures
        if sweep.meaning(f).rows != RowSet.TRAINED and f != "participation_gap"
    ]
    if "population_personal_risk" in sweep.runs:
        shown.append("global_risk")
    for method in methods:
        estimates = {figure: method.runs.estimate(figure) for figure in shown}
        estimates |= {f"{figure}_difference": found for figure, found in method.differences.items()}
        if len(baselines):
            for kind, rows in in_setting(baselines, method.labels).groupby("baseline"):
                share, error = (
                    method.runs.share_scored("population_risk"),
                    typical_error(rows, "risk"),
                )
                risks = rows["risk"].to_numpy()
                estimates[f"{kind}_risk"] = method.runs.level(
                    risks, error, share, sweep.meaning("risk").limits
                )
        record = dict(method.labels)
        for name, found in estimates.items():
            record |= {name: found.mean, f"{name}_low": found.low, f"{name}_high": found.high}
        record["rounds"] = method.runs.value_of("rounds")
        record["megabytes"] = float(method.runs.runs["bytes_sent"].mean()) / 1e6
        speed = rounds_to(replace(method.runs, keys=()), rounds, target or 0).iloc[0]
        record |= {"target": target, "rounds_to_target": speed["rounds"]}
        records.append(record | {"trials": estimates["population_risk"].trials})
    return pd.DataFrame(
        records, columns=list(dict.fromkeys(k for r in sorted(records, key=len)[::-1] for k in r))
    )
