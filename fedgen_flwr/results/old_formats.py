"""Reading what earlier releases stored, in today's terms."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.scores import ClientScores, ScoresBySet, Totals, TotalsBySet
from clients.protocol.specs import Arrays, RowSet
from fedgen_flwr.results.summary import Summary
from strategies.stack import RunProgress, Stack, StackProgress

_SETS = {
    "train": RowSet.TRAINED,
    "held": RowSet.HELD_OUT,
    "empirical": RowSet.TRAINED,
    "population": RowSet.HELD_OUT,
    "unseen": RowSet.UNSEEN,
    "validation": RowSet.VALIDATION,
    "next": RowSet.NEXT,
    "latest": RowSet.LATEST,
}
_COUNTS = {"rows": "count/rows", "positives": "count/positives", "missed_positives": "count/missed"}


def summary(stored: Summary) -> Summary:
    """Add the list of the notes that are warnings."""
    stored.setdefault("warnings", [n for n in stored.get("notes", ()) if "Warning: " in n])
    return stored


def runs_table(table: pd.DataFrame) -> pd.DataFrame:
    """Add the count of lost clients, which only the remark told."""
    lost = table["remark"].str.count(", ") + 1
    return table.assign(lost_clients=lost.where(table["status"] == "incomplete", 0))


def first_checkpoint(old: Any, stack: Stack) -> StackProgress:
    """Convert the state of a stack that was under way in format 1."""
    models = old.models[:, : stack.layout.size].copy()  # the exact solver's sums lay behind them
    runs = []
    for plan, run, model in zip(stack.plans, old.runs, models, strict=True):
        wanted: Sequence[int] = plan.run.wanted.models
        evidence = {
            name: np.array(getattr(run, name)) for name in ("kl", "log_ratio", "mean_log_ratio")
        }
        evidence |= {
            f"model/{round_}": kept for round_, kept in zip(wanted, run.kept, strict=False)
        }
        if 0 in wanted:  # one of a contraction's pair, whose earlier models were not kept
            evidence[f"model/{min(old.exchanges, plan.run.rounds)}"] = model.copy()
            evidence["contractions"] = np.array(run.contractions)
        if run.margins is not None:
            evidence["margins"] = run.margins * plan.weights.sum()
        sums = {}
        for key, values in run.client_sums.items():
            split, name = key.split("/", 1)
            sums[f"{split}/{_COUNTS.get(name, name)}"] = values
        progress = {"history": run.history, "bytes_sent": run.bytes_sent, "lost": run.lost}
        runs.append(_run_progress(run.rule, sums, evidence, failure=run.failure, **progress))
    return StackProgress(models, runs, old.exchanges, old.dropped)


def _run_progress(
    server_state: Arrays, client_sums: Arrays | None, evidence: Arrays, **fields: Any
) -> RunProgress:
    """Formats 1 and 2 kept all scores, totals and models under names with slashes."""
    if client_sums is None:
        return RunProgress(server_state, evidence=evidence, **fields)
    run = RunProgress(server_state, scores=_scores(client_sums), **fields)
    for name, value in evidence.items():
        first, *rest = name.split("/", 2)
        if first == "model":
            run.kept_models[rest[0]] = value
        elif first in _SETS:
            _add_total(run.totals, _SETS[first], rest, value)
        else:
            run.evidence[name] = value
    return run


def _add_total(totals: TotalsBySet, rows: RowSet, path: list[str], value: Any) -> None:
    own = totals.setdefault(rows, Totals())
    match path:
        case []:
            own.moments = value
        case ["weight"]:
            own.weight = float(value)
        case [metric, key]:
            own.metrics.setdefault(metric, {})[key] = value


def _scores(sums: Arrays) -> ScoresBySet:
    scores = {_SETS[s]: ClientScores(sums[f"{s}/count/rows"]) for s in ("train", "held") if sums}
    for name, values in sums.items():
        split, *kind, key = name.split("/", 2)
        own = scores[_SETS[split]]
        tables = {
            "count": own.counts,
            "figure": own.figures,
            "error": own.errors,
            "curve": own.curves,
        }
        if (kind, key) != (["count"], "rows"):
            (tables[kind[0]] if kind else own.losses)[key] = values
    return scores


CHECKPOINT_TYPES: dict[str, Any] = {
    "StackState": SimpleNamespace,
    "RunState": partial(SimpleNamespace, lost=()),
    "StackProgress": StackProgress,
    "RunProgress": partial(_run_progress, client_sums=None),
}
"""What a checkpoint's objects are built with, by the names of their classes when it was written."""
