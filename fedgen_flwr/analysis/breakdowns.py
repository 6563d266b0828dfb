"""One setting's figures by named client, and with more than two classes, by class."""

from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.model import CLASSES
from clients.protocol.run import RowSet
from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.intervals import Estimate, estimate, paired_floor, typical_error
from fedgen_flwr.analysis.statistics import in_setting
from fedgen_flwr.analysis.stored_study import StoredStudy

MOST_LISTED_CLIENTS = 30


def _clients(results: StoredStudy, labels: dict[str, Any]) -> pd.DataFrame:
    counted = results.clients["run"].isin(results.sweep.runs["run"])
    return in_setting(results.clients[counted], labels)


def client_table(results: StoredStudy, labels: dict[str, Any]) -> pd.DataFrame:
    """Return each named client's figures in one setting, as means over the trials."""
    if "guess_risk" not in results.clients:
        return pd.DataFrame()
    clients = _clients(results, labels).rename(columns={"guess_risk": "commonest_class"})
    trained = clients[clients["role"] == "participant"].groupby("client")
    table = trained[["train_rows", "risk", *clients.filter(["sensitivity", "specificity"])]].mean()
    table = table.reindex(sorted(clients["client"].unique()))
    table.insert(
        2, "as_unseen", clients[clients["role"] == "unseen"].groupby("client")["risk"].mean()
    )
    table.insert(3, "commonest_class", clients.groupby("client")["commonest_class"].first())
    if len(results.baselines):
        for at, (kind, rows) in enumerate(
            in_setting(results.baselines, labels).groupby("baseline")
        ):
            table.insert(4 + at, str(kind), rows.groupby("client")["risk"].mean())
    return table.dropna(axis=1, how="all").reset_index()


def gains(results: StoredStudy, labels: dict[str, Any]) -> dict[str, Estimate]:
    """Return by how much each client's risk is lower in the federation than alone, most first."""
    baselines = in_setting(results.baselines, labels) if len(results.baselines) else None
    if baselines is None or not len(alone := baselines[baselines["baseline"] == "alone"]):
        return {}
    trained = _clients(results, labels).query("role == 'participant'")
    by_itself, federated = (t.groupby(["client", "trial"])["risk"].mean() for t in (alone, trained))
    saved = (by_itself - federated).groupby("client")
    units, found = trained.groupby("client")["held_out_rows"].mean(), {}
    for name, own in saved:
        floor = paired_floor(own.mean(), units[name]) if results.sweep.target == CLASSES else 0
        found[str(name)] = estimate(own.to_numpy(), results.sweep.overlap, len(saved), float(floor))
    names = sorted((name for name in found if found[name].trials), key=lambda n: -found[n].mean)
    return {name: found[name] for name in names}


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


def measures_by_client(results: StoredStudy, labels: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each client's risk and metrics on its training rows, held-out rows, and as unseen."""
    clients, records = _clients(results, labels).dropna(subset="risk"), []
    metrics = results.summary.get("limits", ())
    clients = clients.assign(**{name: np.nan for name in metrics if name not in clients})
    names = [name for name in metrics if f"empirical_{name}" in clients]
    names = ["risk", *(name for name in names if clients[name].notna().any())]
    kinds = {
        "participant": (("training", "empirical_"), ("held out", "")),
        "unseen": (("unseen", ""),),
    }
    if len(names) > 1:
        for _, rows in clients.groupby(["client", "role"]):
            for kind, prefix in kinds[rows["role"].iloc[0]]:
                record = {"client": rows["client"].iloc[0], "rows": kind}
                for name in names:
                    found = over_trials(results, rows, prefix + name)
                    record |= {
                        name: found.mean,
                        f"{name}_low": found.low,
                        f"{name}_high": found.high,
                    }
                records.append(record)
    return records


def by_class(results: StoredStudy) -> pd.DataFrame:
    """Return a row for each class, over the chosen setting's runs.

    It has the class's share of the rows, its sensitivity, its AUC against the rest, and the share
    of its rows that is taken for each class.
    """
    classes = results.summary["classes"]
    if len(classes) <= 2 or results.holds_nothing_out or results.curves.empty:
        return pd.DataFrame()
    runs, curves = chosen_setting(results)[1].runs["run"], results.curves
    curves = curves[curves["run"].isin(runs) & (curves["client"] == "")]
    table = pd.DataFrame({"class": classes})
    if len(areas := curves[curves["metric"] == "auc"]):
        table["auc"] = areas.groupby("point")["y"].mean()
    if len(cells := curves[curves["metric"] == "balanced_error"]):
        cells = cells.assign(true=cells["point"] // len(classes))
        of_class = cells.groupby(["run", "true"])["weight"].transform("sum")
        cells = cells.assign(share=of_class, rate=cells["weight"] / of_class)
        means = cells.groupby("point")[["share", "rate"]].mean().to_numpy(float)
        shares, confusion = means.T.reshape(2, len(classes), -1)
        table.insert(1, "share", shares[:, 0])
        table.insert(2, "sensitivity", confusion.diagonal())
        table = table.join(pd.DataFrame(confusion, columns=[f"taken for {c}" for c in classes]))
    return table if table.shape[1] > 1 else pd.DataFrame()
