"""Reading what the first release stored, in today's terms."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from strategies.stack import RunProgress, Stack, StackProgress

CHECKPOINT_TYPES: dict[str, Any] = {
    "StackState": SimpleNamespace,
    "RunState": partial(SimpleNamespace, lost=()),
}
_COUNTS = {"rows": "count/rows", "positives": "count/positives", "missed_positives": "count/missed"}


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the list of the notes that are warnings."""
    return {"warnings": [note for note in stored.get("notes", ()) if "Warning: " in note]} | stored


def runs_table(table: pd.DataFrame) -> pd.DataFrame:
    """Add the count of lost clients, which only the remark told."""
    lost = table["remark"].str.count(", ") + 1
    return table.assign(lost_clients=lost.where(table["status"] == "incomplete", 0))


def checkpoint(old: Any, stack: Stack) -> StackProgress:
    """Convert the state of a stack that was under way."""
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
        runs.append(
            RunProgress(
                run.rule,
                {},
                run.history,
                sums,
                evidence,
                run.bytes_sent,
                False,
                run.lost,
                run.failure,
            )
        )
    return StackProgress(models, runs, old.exchanges, old.dropped)
