"""The results tables that have a row for each client, or for each point of its curves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from clients.protocol.metric import Metric
from clients.protocol.specs import Array, Arrays
from fedgen_flwr.study import risks
from fedgen_flwr.study.entries import Entry
from strategies.data_summary import DataSummary
from strategies.stack import RunProgress

Pairs: TypeAlias = Sequence[tuple[Entry, RunProgress]]
_METRIC_COLUMNS = {"train/figure": "empirical_{}", "held/figure": "{}", "held/error": "{}_se"}


def detection(sums: Arrays) -> Arrays:
    """Return sensitivity and specificity on held-out rows. The second class is the positive."""
    positives, missed = sums["held/count/positives"], sums["held/count/missed"]
    negatives, false_alarms = sums["held/count/rows"] - positives, sums["held/risk"] - missed
    return {
        "sensitivity": 1 - missed / np.where(positives > 0, positives, np.nan),
        "specificity": 1 - false_alarms / np.where(negatives > 0, negatives, np.nan),
    }


def client_rows(pairs: Pairs, data_summary: DataSummary) -> pd.DataFrame:
    """Return each client's sizes, risks and metrics."""
    pairs = [(entry, run) for entry, run in pairs if not run.is_stopped]
    if not pairs:
        return pd.DataFrame()
    shared = set.intersection(*(set(run.client_sums) for _, run in pairs))
    sums = {name: np.concatenate([run.client_sums[name] for _, run in pairs]) for name in shared}
    plans = [entry.plan for entry, _ in pairs]
    sizes = np.array([(len(plan.clients), len(plan.unseen)) for plan in plans])
    table = pd.DataFrame(
        {
            "run": np.repeat([entry.number for entry, _ in pairs], sizes.sum(axis=1)),
            "client": [name for plan in plans for name in plan.clients + plan.unseen],
            "role": np.repeat(np.tile(["participant", "unseen"], len(plans)), sizes.ravel()),
            "train_rows": sums["train/count/rows"].astype(int),
            "held_out_rows": sums["held/count/rows"].astype(int),
            "empirical_risk": risks.client_means(sums, "train", "risk"),
            "risk": risks.client_means(sums, "held", "risk"),
        }
    )
    if any(plan.run.deal.partition == "natural" for plan in plans):
        guesses = {name: 1 - info.commonest_share for name, info in data_summary.clients.items()}
        table["guess_risk"] = table["client"].map(guesses)
        table = table.assign(**detection(sums) if "held/count/positives" in sums else {})
    return table.assign(**_metric_columns(pairs))


def _metric_columns(pairs: Pairs) -> Arrays:
    columns = {}
    for key in dict.fromkeys(key for _, run in pairs for key in run.client_sums):
        kind, _, name = key.rpartition("/")
        if kind in _METRIC_COLUMNS:
            parts = [r.client_sums.get(key, r.client_sums["held/risk"] * np.nan) for _, r in pairs]
            columns[_METRIC_COLUMNS[kind].format(name)] = np.concatenate(parts)
    return columns


def curve_rows(pairs: Pairs, metrics: Mapping[str, Metric]) -> pd.DataFrame:
    """Return the metrics' curves on held-out rows: each client's, and under the name '' all's."""
    found = list(_curves(pairs, metrics))
    if not found:
        return pd.DataFrame()
    labels = pd.DataFrame([labels for labels, _ in found])
    table = labels.loc[labels.index.repeat([curve.shape[1] for _, curve in found])]
    x, y, weight = np.concatenate([curve for _, curve in found], axis=1, dtype=np.float32)
    point = np.concatenate([np.arange(curve.shape[1]) for _, curve in found])
    return table.assign(point=point, x=x, y=y, weight=weight).dropna()


def _curves(pairs: Pairs, metrics: Mapping[str, Metric]) -> Iterator[tuple[dict[str, Any], Array]]:
    for entry, run in (pair for pair in pairs if not pair[1].is_stopped):
        for name, metric in metrics.items():
            labels = {"run": entry.number, "metric": name}
            sums = risks.metric_sums(run.evidence, "population", name)
            if sums and (curve := metric.curve(sums)) is not None:
                yield labels | {"client": "", "unseen": False}, curve
            names = entry.plan.clients + entry.plan.unseen
            for client, own in zip(
                names, run.client_sums.get(f"held/curve/{name}", ()), strict=False
            ):
                yield labels | {"client": client, "unseen": client in entry.plan.unseen}, own
