"""The pictures of a classifier's scores: ROC curves, calibration and the decision curve."""

from collections.abc import Iterator

import pandas as pd

from fedgen_flwr.analysis.net_benefit import NET_BENEFIT, beside_treating_all
from fedgen_flwr.report.drawing import COLOURS
from fedgen_flwr.report.picture import Picture

_CALIBRATION = ("calibration", "Calibration", "predicted probability", "observed share")

_CURVES = {
    "auc": ("roc", "ROC curves", "1 − specificity", "sensitivity"),
    "calibration": _CALIBRATION,
    "calibration_slope": _CALIBRATION,
}
"""For each metric that has a curve: its file's name, its title, and the labels of x and y."""

_MOST_CURVES = 6


def curves(points: pd.DataFrame, where: str, *, classes: int) -> Iterator[Picture]:
    """Yield a picture for each metric among rows of curves.csv. `where` ends each title."""
    for metric, own in points.groupby("metric"):
        if metric == NET_BENEFIT:
            yield _decisions(beside_treating_all(own), where)
        elif metric == "calibration" or (metric in _CURVES and classes == 2):
            yield _curves(own, where, *_CURVES[metric])


def _decisions(curve: pd.DataFrame, where: str) -> Picture:
    rest = (
        ", on rows that did not train. At the risk from which you would treat, the model is worth "
        "using if its line lies above the other two. A net benefit of 0.1 is worth 10 events found "
        "in 100 people, without any false alarm."
    )
    picture = Picture("decision-curve", f"Decision curve{where}", rest, height=2.8)
    (axes,), events = picture.panels, curve["model"].iloc[0]
    axes.plot(curve["threshold"], curve["model"], color=COLOURS[0], label="the model")
    axes.plot(curve["threshold"], curve["treat_all"], "--", color=COLOURS[1], label="treat all")
    axes.axhline(0, linestyle=":", color="black", linewidth=1, label="treat none")
    # With few events, all that matters happens at low thresholds.
    axes.set_xlim(0, min(max(5 * events, 0.1), 1))
    axes.set_ylim(-0.25 * events - 1e-3, 1.1 * events + 1e-3)
    axes.set(xlabel="risk from which to treat", ylabel="net benefit")
    return picture


def _curves(points: pd.DataFrame, where: str, name: str, title: str, x: str, y: str) -> Picture:
    """Each client's curve and that of all, which has the name '', as means over the runs."""
    rest = ", on rows that did not train"
    rest += ", as means over the runs." if points["run"].nunique() > 1 else "."
    picture = Picture(name, title + where, rest, height=4)
    # A client that trains in some runs is drawn from those alone.
    points = points[points["unseen"] == points.groupby("client")["unseen"].transform("min")]
    points = points.assign(x=points["x"] * points["weight"], y=points["y"] * points["weight"])
    sums = points.groupby(["client", "point"])[["x", "y", "weight"]].sum().query("weight > 0")
    means = sums.div(sums["weight"], axis=0)
    overall, *clients = means.index.unique("client")
    shown = picture.first(_MOST_CURVES, clients, "clients")
    (axes,) = picture.panels
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    for client, colour in [*zip(shown, COLOURS, strict=False), (overall, "black")]:
        own = means.loc[client]
        size, width = 3 if len(own) < 20 else 0, 1.2 if client else 2
        axes.plot(own["x"], own["y"], "o-", color=colour, markersize=size, linewidth=width)
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    names, fonts = picture.drawable([*shown, "all clients"])
    axes.figure.legend(
        axes.lines[1:],
        names,
        loc="outside lower center",
        ncols=2,
        prop={"family": fonts, "size": 8},
    )
    return picture
