"""The results tables that have a row for each client, or for each point of its curves."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.messages import ROWS
from clients.protocol.metric import CURVE, OfMetric, statistic_of
from clients.protocol.run import RowSet
from clients.protocol.statistic import Figures, totals_of
from fedgen_flwr.analysis.meanings import SOUND
from fedgen_flwr.analysis.net_benefit import NET_BENEFIT, net_benefit
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.config.keys import NO_FAULT
from fedgen_flwr.statistics.risk import standard_error_of_risk
from strategies.data_summary import DataSummary


def client_columns(entry: Entry) -> Arrays:
    """Return a run's columns of clients.csv, each [clients]. Masked clients have no figures."""
    plan, run = entry.plan, entry.progress
    names, sizes = plan.clients + plan.unseen, run.by_client[ROWS]
    unknown = np.full(len(names), np.nan)
    columns = {
        "run": np.full(len(names), entry.number),
        "client": np.array(names, object),
        "role": np.repeat(["participant", "unseen"], [len(plan.clients), len(plan.unseen)]),
        "train_rows": sizes[RowSet.TRAINED],
        "held_out_rows": sizes[RowSet.HELD_OUT] + sizes.get(RowSet.UNSEEN, 0),
        "empirical_risk": unknown,
        "risk": unknown,
    }
    if run.visits is not None:
        columns["rounds_trained"] = np.pad(run.visits, (0, len(plan.unseen)))
    if plan.run.fault:
        columns["is_faulty"] = np.isin(names, plan.run.faulty).astype(int)
    for one in plan.run.measurements:
        for rows in one.by_client:
            prefix = "empirical_" if rows == RowSet.TRAINED else ""
            for name, values in run.by_client.get(one.key(rows), {}).items():
                if name != CURVE:  # a client is in one of the held-out and the unseen set
                    columns[prefix + name] = np.fmax(columns.get(prefix + name, unknown), values)
    totals = entry.totals("risk")
    for name, size in (("empirical_risk", "train_rows"), ("risk", "held_out_rows")):
        units = np.maximum(columns[size], 1)
        columns[f"{name}_se"] = standard_error_of_risk(columns[name], units, plan.run.task, totals)
    return columns


def among_sound_clients(entry: Entry) -> Figures:
    """Return the population risk of the clients that are not faulty, if the key `fault` is set."""
    plan = entry.plan
    if entry.config.fault == NO_FAULT:
        return {}
    sound = np.flatnonzero(entry.clients(RowSet.HELD_OUT) & ~np.isin(plan.clients, plan.run.faulty))
    columns, figures = client_columns(entry), Figures()
    if len(sound) and columns["held_out_rows"][sound].all():
        shares = plan.weights[sound] / plan.weights[sound].sum()
        units = 1 / (shares**2 / columns["held_out_rows"][sound]).sum()
        totals = entry.totals("risk")
        for name in (name for name in ("risk", "personal_risk") if name in columns):
            risk = float(shares @ columns[name][sound])
            error = standard_error_of_risk(risk, units, plan.run.task, totals)
            figures |= {f"{SOUND}_{name}": risk, f"{SOUND}_{name}_se": error}
    return figures


def client_rows(entries: Sequence[Entry], data_summary: DataSummary) -> pd.DataFrame:
    """Return each client's sizes, risks and metrics."""
    entries = [e for e in entries if e.progress.by_client and not e.progress.is_stopped]
    if not entries:
        return pd.DataFrame()
    by_run, columns = list(map(client_columns, entries)), {}
    for name in dict.fromkeys(chain(*by_run)):
        parts = [own.get(name, own["risk"] * np.nan) for own in by_run]
        columns[name] = np.concatenate(parts)
    table = pd.DataFrame(columns)
    if any(entry.config.has_named_clients for entry in entries):
        guesses = {name: 1 - info.commonest_share for name, info in data_summary.clients.items()}
        is_shown = (table["role"] == "unseen") | (not entries[0].plan.run.is_masked)
        table["guess_risk"] = table["client"].map(guesses).where(is_shown)
    return table


def curve_rows(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return the metrics' curves on held-out rows: each client's, and under the name '' all's."""
    labels = pd.DataFrame(_curves(entries), columns=["run", "metric", "client", "unseen", "curve"])
    if not (curves := list(labels.pop("curve"))):
        return pd.DataFrame()
    table = labels.loc[labels.index.repeat([curve.shape[1] for curve in curves])]
    x, y, weight = np.concatenate(curves, axis=1, dtype=np.float32)
    point = table.groupby(level=0).cumcount().to_numpy()
    return table.assign(point=point, x=x, y=y, weight=weight).dropna()


def _curves(entries: Sequence[Entry]) -> Iterator[tuple[int, str, str, bool, Array]]:
    """Yield each curve after its run, its metric, its client and whether that is unseen."""
    statistic = cache(statistic_of)
    for entry in entries:
        run, names = entry.progress, entry.plan.clients + entry.plan.unseen
        if run.is_stopped or not run.sums:
            continue
        has_enough = run.by_client[ROWS][RowSet.HELD_OUT].sum() >= FEWEST_PEOPLE
        scores = entry.totals("auc").get(RowSet.HELD_OUT)
        if scores and has_enough and "counts" in scores.sums and entry.setting.model.gives_log_odds:
            yield entry.number, NET_BENEFIT, "", False, net_benefit(scores.means["counts"])
        for one in entry.plan.run.measurements:
            if not isinstance(made := statistic(one), OfMetric):
                continue
            total = totals_of(one, run.sums).get(RowSet.HELD_OUT)
            if total and has_enough and (curve := made.metric.curve(total.means)) is not None:
                yield entry.number, one.name, "", False, curve
            for rows in one.by_client:
                curves = run.by_client.get(one.key(rows), {}).get(CURVE, ())
                for client, own in zip(names, curves, strict=False):
                    yield entry.number, one.name, client, rows == RowSet.UNSEEN, own
