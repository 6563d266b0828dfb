"""What `tune` picked, and whether the grid was wide enough."""

from typing import Any

import pandas as pd

from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.analysis.stored_study import StoredStudy


def picked_values(results: StoredStudy) -> list[dict[str, Any]]:
    """Return for each setting and tuned key how often each value was picked.

    `edge` is 'lowest' or 'highest' if most picks lie at that end, and a value beyond it exists.
    """
    records = []
    if results.tuned:
        for labels, setting in results.sweep.split(results.sweep.keys):
            for key in results.tuned:
                if (counts := setting.runs[key].value_counts().sort_index()).empty:
                    continue  # another plug-in's key
                records.append(
                    {
                        "setting": label(labels),
                        "key": key.replace("_", "-"),
                        "picks": list(zip(counts.index.tolist(), counts.tolist(), strict=True)),
                        "edge": _edge(counts, results.candidates[key].dropna()),
                    }
                )
    return records


def _edge(counts: "pd.Series[int]", grid: "pd.Series[Any]") -> str:
    if not pd.api.types.is_numeric_dtype(grid) or pd.api.types.is_bool_dtype(grid):
        return ""
    least = 1 if pd.api.types.is_integer_dtype(grid) else 0
    if grid.min() > least and 2 * counts.get(grid.min(), 0) > counts.sum():
        return "lowest"
    return "highest" if 2 * counts.get(grid.max(), 0) > counts.sum() else ""
