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
        cells = cells.assign(true=cells["point"] // len(classes))
        of_class = cells.groupby(["run", "true"])["weight"].transform("sum")
        cells = cells.assign(share=of_class, rate=cells["weight"] / of_class)
        means = cells.groupby("point")[["share", "rate"]].mean().to_numpy(float)
        shares, confusion = means.T.reshape(2, len(classes), -1)
        table.insert(1, "share", shares[:, 0])
        table.insert(2, "sensitivity", confusion.diagonal())
        table = table.join(pd.DataFrame(confusion, columns=[f"taken for {c}" for c in classes]))
    return table if table.shape[1] > 1 else pd.DataFrame()
