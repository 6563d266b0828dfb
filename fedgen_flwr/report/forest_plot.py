"""An exact fit's coefficients with their intervals, as a forest plot."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedgen_flwr.report.drawing import COLOURS, Picture
from fedgen_flwr.report.fonts import drawable
from fedgen_flwr.report.text import printable

_MOST_ROWS = 60
_WIDEST_ODDS = 1e100  # a logarithmic axis overflows towards 1e300


def forest_plot(table: pd.DataFrame) -> list[Picture]:
    """Return the plot of a table of coefficients, if it has intervals."""
    if "p_value" not in table:
        return []
    name = "odds_ratio" if "odds_ratio" in table else "coefficient"
    shown = table.iloc[:-1].dropna(subset="p_value")
    if name == "odds_ratio":
        shown = shown[
            (shown.odds_ratio_low > 1 / _WIDEST_ODDS) & (shown.odds_ratio_high < _WIDEST_ODDS)
        ]
    shown = shown.iloc[:_MOST_ROWS]
    if shown.empty:
        return []
    value, low, high = (shown[name + end].to_numpy() for end in ("", "_low", "_high"))
    figure = Figure((4.6, 0.9 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(
        value,
        range(len(shown)),
        xerr=[value - low, high - value],
        fmt="s",
        color=COLOURS[0],
        markersize=4,
    )
    axes.axvline(int(name == "odds_ratio"), linestyle=":", color="grey", linewidth=1)
    if name == "odds_ratio":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if high.max() < 1000 * low.min() else (1,))
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    labels = [
        printable(str(row.input))[:36]
        + f"\n(against {printable(str(row.reference))[:26]})" * bool(row.reference)
        for row in shown.itertuples()
    ]
    names, fonts, remark = drawable(labels)
    axes.set_yticks(range(len(shown)), names, fontfamily=fonts)
    axes.set(xlabel=name.replace("_", " "), ylim=(len(shown) - 0.4, -0.6))
    caption = (
        f"The saved model's {name.replace('_', ' ')}s with their 95% intervals. That of a number "
        "is for one more unit of it."
    )
    if len(shown) < (inputs := len(table) - 1):
        caption += f" It shows {len(shown)} of the {inputs} inputs; coefficients.csv has them all."
    return [Picture("coefficients", figure, caption + remark)]
