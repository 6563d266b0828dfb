"""The results tables that have a row for each client, or for each point of its curves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.metric import Metric
from clients.protocol.run import BY_CLIENT, RowSet
from clients.protocol.scores import ClientScores
from fedgen_flwr.analysis import risks
from fedgen_flwr.study.entries import Entry
from fedgen_flwr.study.standard_errors import error_of_a_risk
from strategies.data_summary import DataSummary
from strategies.stack import RunProgress

Pairs: TypeAlias = Sequence[tuple[Entry, RunProgress]]
_FURTHER_RISKS = ("personal_risk", "beyond_tolerance")


def client_rows(pairs: Pairs, data_summary: DataSummary) -> pd.DataFrame:
    """Return each client's sizes, risks and metrics."""
    pairs = [(entry, run) for entry, run in pairs if run.scores and not run.is_stopped]
    if not pairs:
        return pd.DataFrame()
    trained, held = (_joined([run.scores[rows] for _, run in pairs]) for rows in BY_CLIENT)
    plans = [entry.plan for entry, _ in pairs]
    sizes = np.array([(len(plan.clients), len(plan.unseen)) for plan in plans])
    table = pd.DataFrame(
        {
            "run": np.repeat([entry.number for entry, _ in pairs], sizes.sum(axis=1)),
            "client": [name for plan in plans for name in plan.clients + plan.unseen],
            "role": np.repeat(np.tile(["participant", "unseen"], len(plans)), sizes.ravel()),
            "train_rows": trained.rows.astype(int),
            "held_out_rows": held.rows.astype(int),
            "empirical_risk": trained.means(),
            "risk": held.means(),
            "empirical_risk_se": _errors_of_risks(pairs, RowSet.TRAINED),
            "risk_se": _errors_of_risks(pairs, RowSet.HELD_OUT),
        }
    )
    if any(plan.run.deal.partition == "natural" for plan in plans):
        guesses = {name: 1 - info.commonest_share for name, info in data_summary.clients.items()}
        table = table.assign(guess_risk=table["client"].map(guesses), **risks.detection(held))
    columns = {name: held.means(name) for name in _FURTHER_RISKS if name in held.losses}
    for prefix, scores in (("empirical_", trained), ("", held)):
        columns |= {prefix + name: figures for name, figures in scores.figures.items()}
        columns |= {f"{prefix}{name}_se": errors for name, errors in scores.errors.items()}
    table = table.assign(**columns)
    if plans[0].run.is_masked:  # each such client was given the total's figures
        table.loc[table["role"] == "participant", "empirical_risk":] = np.nan
    return table


def _errors_of_risks(pairs: Pairs, rows: RowSet) -> Array:
    errors = []
    for entry, run in pairs:
        scores = run.scores[rows]
        units = np.maximum(scores.rows, 1)
        errors.append(error_of_a_risk(scores.means(), units, entry.plan.run.task, run.totals))
    return np.concatenate(errors)


def _joined(parts: Sequence[ClientScores]) -> ClientScores:
    edges = np.cumsum([0, *(len(part.rows) for part in parts)])
    whole = ClientScores(np.zeros(edges[-1]))
    for part, start, stop in zip(parts, edges, edges[1:], strict=False):
        whole.put(slice(start, stop), part)
    return whole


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
            sums = risks.metric_sums(run.totals, RowSet.HELD_OUT, name)
            has_enough = (
                run.scores[RowSet.HELD_OUT].rows[: len(entry.plan.clients)].sum() >= FEWEST_PEOPLE
            )
            if sums and has_enough and (curve := metric.curve(sums)) is not None:
                yield labels | {"client": "", "unseen": False}, curve
            names = entry.plan.clients + entry.plan.unseen
            curves = run.scores[RowSet.HELD_OUT].curves.get(name, ())
            for client, own in zip(names, curves, strict=False):
                yield labels | {"client": client, "unseen": client in entry.plan.unseen}, own
