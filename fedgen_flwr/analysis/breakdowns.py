"""One setting's figures by named client, by class, and by the threshold for acting."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.model import CLASSES
from clients.protocol.run import RowSet
from fedgen_flwr.analysis.claims import ChosenSetting, chosen_setting
from fedgen_flwr.analysis.intervals import (
    Estimate,
    as_columns,
    estimate,
    paired_floor,
    typical_error,
)
from fedgen_flwr.analysis.net_benefit import NET_BENEFIT, beside_treating_all
from fedgen_flwr.analysis.stored_study import StoredStudy

MOST_LISTED_CLIENTS = 30
_KINDS_OF_ROWS = {
    "participant": {"training": "empirical_", "held out": ""},
    "unseen": {"unseen": ""},
}
"""For each role, its kinds of rows and the prefix of their columns in clients.csv."""


def client_table(chosen: ChosenSetting) -> pd.DataFrame:
    """Return each named client's figures, as means over the trials."""
    clients = chosen.clients
    if "guess_risk" not in clients:
        return pd.DataFrame()
    trained = clients.query("role == 'participant'")
    columns = {
        "train_rows": _by_client(trained, "train_rows"),
        "risk": _by_client(trained),
        "as_unseen": _by_client(clients.query("role == 'unseen'")),
        "commonest_class": clients.groupby("client")["guess_risk"].first(),
    }
    for kind, rows in chosen.baselines.items():
        columns[kind] = _by_client(rows)
    for rate in clients.filter(["sensitivity", "specificity"]):
        columns[rate] = _by_client(trained, rate)
    return pd.DataFrame(columns).dropna(axis=1, how="all").reset_index()


def _by_client(rows: pd.DataFrame, column: str = "risk") -> "pd.Series[float]":
    return rows.groupby("client")[column].mean()


def gains(chosen: ChosenSetting) -> dict[str, Estimate]:
    """Return by how much each client's risk is lower in the federation than alone, most first."""
    if "alone" not in chosen.baselines:
        return {}
    sweep, trained = chosen.study.sweep, chosen.clients.query("role == 'participant'")
    alone, federated = (
        rows.groupby(["client", "trial"])["risk"].mean()
        for rows in (chosen.baselines["alone"], trained)
    )
    saved = (alone - federated).groupby("client")
    units, found = _by_client(trained, "held_out_rows"), {}
    for name in saved.mean().dropna().sort_values(ascending=False, kind="stable").index:
        own = saved.get_group(name)
        floor = float(paired_floor(own.mean(), units[name])) if sweep.target == CLASSES else 0
        found[name] = estimate(own.to_numpy(), sweep.overlap, len(saved), floor)
    return found


def over_trials(results: StoredStudy, rows: pd.DataFrame, column: str) -> Estimate:
    """Return one client's mean figure, from its rows of clients.csv in one role."""
    sweep, values = results.sweep, rows.groupby("trial")[column].mean().to_numpy(float)
    if np.isnan(values).any():  # the trials with enough events for it are no fair sample
        values = values[:0]
    held, trained = rows[["held_out_rows", "train_rows"]].mean()
    meaning = sweep.meaning(column)
    share = (trained if meaning.rows == RowSet.TRAINED else held) / max(held + trained, 1)
    if "population_fixed_rows" in sweep.runs:
        share = 1.0
    return sweep.level(values, typical_error(rows, column, meaning.rows), share, meaning.limits)


def measures_by_client(chosen: ChosenSetting) -> Iterator[dict[str, Any]]:
    """Yield a record for each client and kind of rows, with its risk and metrics, if it has any."""
    clients = chosen.clients.dropna(subset="risk")
    metrics = [
        name
        for name in clients.filter(chosen.study.summary.get("limits", ())).dropna(axis=1, how="all")
        if f"empirical_{name}" in clients
    ]
    if metrics:
        for (client, role), rows in clients.groupby(["client", "role"]):
            for kind, prefix in _KINDS_OF_ROWS[role].items():
                found = {n: over_trials(chosen.study, rows, prefix + n) for n in ("risk", *metrics)}
                yield {"client": client, "rows": kind} | as_columns(found)


def by_class(results: StoredStudy) -> pd.DataFrame:
    """Return a row for each class, over the chosen setting's runs.

    It has the class's share of the rows, its sensitivity, its AUC against the rest, and the share
    of its rows that is taken for each class.
    """
    classes = results.summary["classes"]
    if len(classes) <= 2 or results.holds_nothing_out or results.curves.empty:
        return pd.DataFrame()
    curves = chosen_setting(results).rows_in(results.curves).query("client == ''")
    table = pd.DataFrame({"class": classes})
    if len(areas := curves.query("metric == 'auc'")):
        table["auc"] = areas.groupby("point")["y"].mean()
    if len(cells := curves.query("metric == 'balanced_error'")):
        cells = cells.assign(true=cells["point"] // len(classes))
        of_class = cells.groupby(["run", "true"])["weight"].transform("sum")
        cells = cells.assign(share=of_class, rate=cells["weight"] / of_class)
        means = cells.groupby("point")[["share", "rate"]].mean().to_numpy(float)
        shares, confusion = means.T.reshape(2, len(classes), -1)
        table.insert(1, "share", shares[:, 0])
        table.insert(2, "sensitivity", confusion.diagonal())
        table = table.join(pd.DataFrame(confusion, columns=[f"taken for {c}" for c in classes]))
    return table if table.shape[1] > 1 else pd.DataFrame()


def decision_curve(results: StoredStudy) -> pd.DataFrame:
    """Return the net benefit at each threshold on held-out rows, over the chosen setting's runs."""
    if results.holds_nothing_out or results.curves.empty:
        return pd.DataFrame()
    points = chosen_setting(results).rows_in(results.curves).query(f"metric == '{NET_BENEFIT}'")
    return beside_treating_all(points) if len(points) else pd.DataFrame()
