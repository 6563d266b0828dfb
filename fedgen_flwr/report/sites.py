"""The figures of a clinical or credit paper: ROC, calibration, and each site's error."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedgen_flwr.analysis.breakdowns import MOST_LISTED_CLIENTS, over_trials
from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.statistics import in_setting, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.drawing import COLOURS, Picture, drawable, label_errors
from fedgen_flwr.report.text import printable

_CALIBRATION = ("calibration", "Calibration", "predicted probability", "observed share")
_CURVES = {
    "auc": ("roc", "ROC curves", "1 − specificity", "sensitivity"),
    "calibration": _CALIBRATION,
    "calibration_slope": _CALIBRATION,
}
_SITE_COLOURS = COLOURS[:6]


def pictures(results: StoredStudy) -> Iterator[Picture]:
    """Yield the pictures that the chosen setting has the data for."""
    labels, setting = chosen_setting(results)
    where = f" at {label(labels)}" if labels else ""
    if len(curves := results.curves):
        curves = curves[curves["run"].isin(setting.runs["run"])]
        drawn = _CURVES if len(results.summary["classes"]) == 2 else ["calibration"]
        for metric, points in curves[curves["metric"].isin(drawn)].groupby("metric"):
            yield _curves(points, _CURVES[str(metric)], where)
    if "guess_risk" in results.clients and not results.foreign:
        clients = results.clients[results.clients["run"].isin(setting.runs["run"])]
        clients = clients.dropna(subset="risk")
        if 1 < clients["client"].nunique() <= MOST_LISTED_CLIENTS:
            yield _by_site(results, clients, labels)


def _curves(points: pd.DataFrame, words: tuple[str, str, str, str], where: str) -> Picture:
    name, title, x_label, y_label = words
    trains = points.groupby("client")["unseen"].transform("min").eq(False)
    points = points[~(points["unseen"] & trains)]
    points = points.assign(x=points["x"] * points["weight"], y=points["y"] * points["weight"])
    sums = points.groupby(["client", "point"])[["x", "y", "weight"]].sum().query("weight > 0")
    overall, *clients = sums.index.unique("client")
    shown = clients[: len(_SITE_COLOURS)]
    names, fonts, remark = drawable([printable(client)[:24] for client in shown])
    figure = Figure((4.2, 4.8), layout="constrained")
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
        loc="outside lower center",
        ncols=2,
        prop={"family": fonts, "size": 8},
    )
    caption = f"{title}{where}, on rows that did not train, as means over the runs."
    if len(shown) < len(clients):
        caption += f" Only the first {len(shown)} of {len(clients)} clients are drawn."
    return Picture(name, figure, caption + remark)


def _by_site(results: StoredStudy, clients: pd.DataFrame, labels: dict[str, Any]) -> Picture:
    """Each site's error with its interval: in the federation, alone, and left out."""
    sites, say = sorted(clients["client"].unique()), Amounts(results.risk_kind)
    kinds = {
        "took part": clients[clients["role"] == "participant"],
        "left out": clients[clients["role"] == "unseen"],
    }
    if len(results.baselines):
        kinds["trained alone"] = in_setting(results.baselines, labels).query("baseline == 'alone'")
    kinds = {heading: rows for heading, rows in kinds.items() if len(rows)}
    figure = Figure((4.2, 1.2 + 0.2 * (len(kinds) + 0.5) * len(sites)), layout="constrained")
    axes = figure.subplots()
    for number, (heading, rows) in enumerate(kinds.items()):
        found = {
            sites.index(s): over_trials(results, own, "risk") for s, own in rows.groupby("client")
        }
        mean, low, high = np.array([(one.mean, one.low, one.high) for one in found.values()]).T
        places = np.array([*found]) + 0.22 * (number - (len(kinds) - 1) / 2)
        style: dict[str, Any] = {"fmt": "osD"[number], "color": COLOURS[number], "markersize": 4}
        axes.errorbar(mean, places, xerr=[mean - low, high - mean], label=heading, **style)
    names, fonts, remark = drawable([printable(site)[:24] for site in sites])
    axes.set_yticks(range(len(sites)), names, fontfamily=fonts)
    axes.set_ylim(len(sites) - 0.4, -0.6)
    label_errors(axes.xaxis, "risk", say)
    figure.legend(loc="outside upper center", ncols=3)
    where = f" at {label(labels)}" if labels else ""
    caption = f"Each site's {say.noun}{where}, on its rows that did not train."
    if results.sweep.has_intervals:
        caption += " Bars are 95% intervals."
    return Picture("left-out" if "left_out" in clients else "sites", figure, caption + remark)
