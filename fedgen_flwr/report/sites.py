"""The figures of a clinical or credit paper: ROC, calibration, and each site left out in turn."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fedgen_flwr.analysis.by_client import MOST_LISTED_CLIENTS, over_trials
from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.drawing import COLOURS, Picture
from fedgen_flwr.report.fonts import drawable
from fedgen_flwr.report.text import printable

_CURVES = {
    "auc": ("roc", "ROC curves", "1 − specificity", "sensitivity"),
    "calibration": ("calibration", "Calibration", "predicted probability", "observed share"),
}
_SITE_COLOURS = COLOURS[:6]


def pictures(results: StoredStudy) -> Iterator[Picture]:
    """Yield those that the chosen setting has the data for."""
    labels, setting = chosen_setting(results)
    where = f" at {label(labels)}" if labels else ""
    if len(curves := results.curves):
        curves = curves[curves["run"].isin(setting.runs["run"])]
        drawn = _CURVES if len(results.summary["classes"]) == 2 else ["calibration"]
        for metric, points in curves[curves["metric"].isin(drawn)].groupby("metric"):
            yield _curves(points, _CURVES[str(metric)], where)
    if "left_out" in setting.runs and setting.runs["left_out"].nunique() <= MOST_LISTED_CLIENTS:
        yield _forest(results, setting, where)


def _curves(points: pd.DataFrame, words: tuple[str, str, str, str], where: str) -> Picture:
    name, title, x_label, y_label = words
    trains = points.groupby("client")["unseen"].transform("min").eq(False)
    points = points[~(points["unseen"] & trains)]
    points = points.assign(x=points["x"] * points["weight"], y=points["y"] * points["weight"])
    sums = points.groupby(["client", "point"])[["x", "y", "weight"]].sum().query("weight > 0")
    overall, *clients = sums.index.unique("client")
    shown = clients[: len(_SITE_COLOURS)]
    names, fonts, remark = drawable([printable(client)[:24] for client in shown])
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    lines = []
    for client, colour in [*zip(shown, _SITE_COLOURS, strict=False), (overall, "black")]:
        own = sums.loc[client]
        style: dict[str, Any] = {"marker": "o" if len(own) < 20 else "", "markersize": 3}
        width = 1.2 if client else 2
        lines += axes.plot(
            own["x"] / own["weight"],
            own["y"] / own["weight"],
            color=colour,
            linewidth=width,
            **style,
        )
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    figure.legend(
        lines,
        [*names, "all clients"],
        loc="outside right center",
        prop={"family": fonts, "size": 8},
    )
    caption = f"{title}{where}, on rows that did not train, as means over the runs."
    if len(shown) < len(clients):
        caption += f" Only the first {len(shown)} of {len(clients)} clients are drawn."
    return Picture(name, figure, caption + remark)


def _forest(results: StoredStudy, setting: Sweep, where: str) -> Picture:
    clients = results.clients[results.clients["run"].isin(setting.runs["run"])]
    sites = sorted(setting.runs["left_out"].unique())
    figure = Figure((6, 1.3 + 0.35 * len(sites)), layout="constrained")
    axes = figure.subplots()
    kinds = (
        ("unseen", "unseen_risk", "left out", -0.13),
        ("participant", "population_risk", "took part", 0.13),
    )
    for colour, (role, overall, heading, shift) in zip(COLOURS[1::-1], kinds, strict=True):
        own = clients[clients["role"] == role]
        found = [
            over_trials(results, own[own["client"] == site], "risk")
            if (own["client"] == site).any()
            else None
            for site in sites
        ]
        for at, point in enumerate([*found, setting.estimate(overall)]):
            if point:
                bars = [[point.mean - point.low], [point.high - point.mean]]
                is_all = at == len(sites)
                axes.errorbar(
                    point.mean,
                    at + shift,
                    xerr=bars,
                    fmt="D" if is_all else "o",
                    color=colour,
                    markersize=4,
                    label=heading if is_all else "",
                )
    names, fonts, remark = drawable([printable(site)[:24] for site in sites])
    axes.set_yticks(range(len(sites) + 1), [*names, "mean"], fontfamily=fonts)
    axes.set(xlabel="risk", ylim=(len(sites) + 0.6, -0.6))
    figure.legend(loc="outside upper center", ncols=2)
    caption = (
        f"Each site's risk{where}: on its rows beside the slice for scaling when it was left out, "
        "and on its held-out rows when it took part."
    )
    if setting.runs["trial"].nunique() > 1:
        caption += " Bars are 95% intervals."
    return Picture("left-out", figure, caption + remark)
