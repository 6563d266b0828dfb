"""Which method is best, and is the difference real? One table, as a paper would print it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.errors import InputError
from fedgen_flwr.analysis.statistics import Estimate, Sweep, estimate, in_setting

METHOD_KEYS = ("strategy", "model", "local")
COMPARED = ("population_risk", "generalization_error", "unseen_risk")


@dataclass(frozen=True)
class Method:
    """A setting, and its paired differences from the first method under the same other keys."""

    labels: dict[str, Any]
    runs: Sweep
    differences: dict[str, Estimate]


def method_key(sweep: Sweep) -> str | None:
    """Return the swept key whose values are methods, if there is one."""
    return next((key for key in METHOD_KEYS if key in sweep.keys), None)


def compare_methods(sweep: Sweep) -> list[Method]:
    """Return every setting once. All the differences' intervals hold together, with 95%."""
    if not (key := method_key(sweep)):
        return []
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


def methods_table(
    sweep: Sweep, rounds: pd.DataFrame, baselines: pd.DataFrame, target: float | None
) -> pd.DataFrame:
    """Return a row for each method. The default `target` is the worst method's final risk."""
    methods, records = compare_methods(sweep), []
    if methods and target is None:
        target = float(np.nanmax([m.runs.estimate("population_risk").mean for m in methods]))
    shown = [f for f in sweep.figures if not f.startswith(("empirical_", "participation_"))]
    for method in methods:
        estimates = {figure: method.runs.estimate(figure) for figure in shown}
        estimates |= {f"{figure}_difference": found for figure, found in method.differences.items()}
        for kind, rows in (
            in_setting(baselines, method.labels).groupby("baseline") if len(baselines) else ()
        ):
            found = estimate(rows["risk"].to_numpy(), method.runs.overlap)
            estimates[f"{kind}_risk"] = sweep.kept_in_range(found, "risk")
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
