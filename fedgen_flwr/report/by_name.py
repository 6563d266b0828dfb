"""Figures with a line or a row for each name in the data: a client, a class or an input."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from clients.protocol.arrays import Array
from fedgen_flwr.analysis.breakdowns import MOST_LISTED_CLIENTS, over_trials
from fedgen_flwr.analysis.claims import ChosenSetting
from fedgen_flwr.report.amounts import Amounts, at
from fedgen_flwr.report.curves import curves
from fedgen_flwr.report.drawing import COLOURS, label_axis
from fedgen_flwr.report.effects import per_step
from fedgen_flwr.report.picture import Picture
from fedgen_flwr.report.selection import quantity
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.summary import Headline

_IDEALLY_ONE = ("calibration_slope", "observed_over_expected")
_MOST_CLASSES = 13
_MOST_ROWS = 60
_WIDEST_ODDS = 1e100  # a logarithmic axis overflows towards 1e300
_LONGEST_LABEL = 200


def pictures(chosen: ChosenSetting) -> Iterator[Picture]:
    """Yield the pictures that the chosen setting has the data for."""
    results, say = chosen.study, Amounts(chosen.study.risk_kind)
    classes = results.summary["classes"]
    if counts := results.summary.get("class_counts"):
        yield _classes(np.array(counts), classes)
    if len(results.curves):
        yield from curves(chosen.rows_in(results.curves), at(chosen.labels), classes=len(classes))
    clients, are_named = chosen.clients.dropna(subset="risk"), "guess_risk" in chosen.clients
    if len(clients) and (are_named or "unseen_risk" in results.sweep.figures):
        yield _over_clients(clients, at(chosen.labels), say)
    if are_named and not results.foreign and 1 < clients["client"].nunique() <= MOST_LISTED_CLIENTS:
        yield _by_site(chosen, clients, say)


def _draw_intervals(
    axes: Axes, places: Sequence[float], figures: Array, kind: int = 0, name: str = ""
) -> None:
    """Draw `figures` [places, 3], each a value and its two ends. Up to three kinds can differ."""
    values, low, high = figures.T
    axes.hlines(places, low, high, color=COLOURS[kind])
    axes.plot(values, places, "sDo"[kind], color=COLOURS[kind], markersize=4, label=name)


def _by_site(chosen: ChosenSetting, clients: pd.DataFrame, say: Amounts) -> Picture:
    """Each site's error with its interval: in the federation, left out, and alone."""
    sites = sorted(clients["client"].unique())
    roles = clients["role"].map({"participant": "took part", "unseen": "left out"})
    kinds = list(clients.groupby(roles))[::-1]
    if "alone" in chosen.baselines:
        kinds.append(("trained alone", chosen.baselines["alone"]))
    picture = Picture(
        "left-out" if "left_out" in clients else "sites",
        f"Each site's {say.noun}{at(chosen.labels)}, on its rows that did not train",
        height=1 + 0.15 * (len(kinds) + 0.5) * len(sites),
    )
    (axes,) = picture.panels
    for index, (heading, rows) in enumerate(kinds):
        by_site = rows.groupby("client")
        figures = [over_trials(chosen.study, own, "risk").figures for _, own in by_site]
        places = [sites.index(name) + 0.22 * (index - (len(kinds) - 1) / 2) for name, _ in by_site]
        _draw_intervals(axes, places, np.array(figures), index, heading)
    if chosen.study.sweep.has_intervals:
        picture.caption += " Bars are 95% intervals."
    picture.name_rows(sites)
    label_axis(axes.xaxis, quantity("risk", say))
    return picture


def sites_plot(headline: Headline) -> Iterator[Picture]:
    """Yield the plot of the sites that were left out, if there is a range for a new one."""
    new = [record for record in headline.get("new_site", ()) if not record["withheld"]]
    sites = pd.DataFrame(headline.get("sites_left_out", ()))
    if not (new and len(sites)):
        return
    say = Amounts(headline["risk_kind"])
    picture = Picture(
        "new-site",
        "Each site under the model that was trained without it, and the range for a new site",
        ". A site's bar is its own 95% interval.",
        further=[record["measure"] for record in new[1:]],
        height=0.8 + 0.18 * len(sites),
    )
    for axes, record in zip(picture.panels, new, strict=True):
        measure = record["measure"]
        figures = sites[[measure, f"{measure}_low", f"{measure}_high"]].to_numpy(float)
        _draw_intervals(axes, sites.index, figures)
        of_a_new_site = np.array([[record["typical"], record["low"], record["high"]]])
        _draw_intervals(axes, [len(sites)], of_a_new_site, kind=1)
        label_axis(axes.xaxis, quantity(measure, say))
        if measure in _IDEALLY_ONE:
            axes.axvline(1, linestyle=":", color="grey", linewidth=1)
    picture.name_rows([*sites["site"], "a new site"])
    yield picture


def _over_clients(clients: pd.DataFrame, where: str, say: Amounts) -> Picture:
    """The distribution of the risk over clients."""
    title = (
        f"The {say.noun} over clients{where}: participants on their held-out rows, unseen clients "
        "on all of theirs"
    )
    picture = Picture("clients", title)
    (axes,) = picture.panels
    colours = {"participant": COLOURS[0], "unseen": COLOURS[1]}
    for role, rows in clients.groupby("role"):
        axes.ecdf(rows["risk"], label=role, color=colours[role])
    if clients["run"].nunique() > 1:
        picture.caption += " The curves count each client once in every run."
    label_axis(axes.xaxis, quantity("risk", say))
    axes.set(xlabel=f"a client's {say.noun}", ylabel="share of clients at or below")
    return picture


def _classes(counts: Array, classes: Sequence[str]) -> Picture:
    """How many rows of each class the clients have, from `counts` [clients, classes]."""
    title = f"The classes of {len(counts)} clients of the first run"
    picture = Picture("classes", title)
    (axes,) = picture.panels
    image = axes.imshow(counts.T, aspect="auto", cmap="Blues", interpolation="none", vmin=0)
    axes.figure.colorbar(image, label="rows")
    picture.name_rows(classes, 16, step=math.ceil(len(classes) / _MOST_CLASSES))
    axes.set(xlabel="client", ylabel="class")
    axes.locator_params("x", nbins=10, integer=True)
    return picture


def forest_plot(card: ModelCard) -> Iterator[Picture]:
    """Yield the plot of the effects that have an interval, if any has."""
    has_odds, estimated = bool(card.schema.classes), per_step(card).dropna(subset="p_value")
    shown, name = estimated, "odds ratio" if has_odds else "difference"
    if has_odds:
        shown = shown[(shown["low"] > 1 / _WIDEST_ODDS) & (shown["high"] < _WIDEST_ODDS)]
    shown = shown.iloc[:_MOST_ROWS]
    if not (count := len(shown)):
        return
    title, rest = f"Each {name} with its 95% interval", ". The dotted line is no effect."
    if count < len(estimated):
        rest += f" It shows {count} of the {len(estimated)} estimates; the table has all."
    picture = Picture("coefficients", title, rest, height=0.7 + 0.32 * count)
    (axes,) = picture.panels
    _draw_intervals(axes, range(count), shown[["effect", "low", "high"]].to_numpy())
    axes.axvline(int(has_odds), linestyle=":", color="grey", linewidth=1)
    if has_odds:
        axes.set_xscale("log")
        multiples = (1, 2, 5) if shown["high"].max() < 1000 * shown["low"].min() else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=multiples))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    picture.name_rows(list(map(_label, shown["input"], shown["reference"])), _LONGEST_LABEL)
    axes.set_xlabel(name)
    yield picture


def _label(name: str, reference: str) -> str:
    """Shorten a long name in its middle, since the step or the category is at its end."""
    name = name if len(name) <= 30 else f"{name[:15]}…{name[-14:]}"
    return f"{name}\n(against {reference[:20]})" if reference else name
