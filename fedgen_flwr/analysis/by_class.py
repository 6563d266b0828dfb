"""With more than two classes: what becomes of each one's held-out rows."""

import pandas as pd

from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.stored_study import StoredStudy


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
        shares = cells.groupby("point")["weight"].mean().to_numpy(float).reshape(len(classes), -1)
        confusion = pd.DataFrame(shares, columns=[f"taken for {name}" for name in classes])
        confusion = confusion.div(confusion.sum(axis=1), axis=0)
        table.insert(1, "share", shares.sum(axis=1))
        table.insert(2, "sensitivity", confusion.to_numpy().diagonal())
        table = table.join(confusion)
    return table if table.shape[1] > 1 else pd.DataFrame()
