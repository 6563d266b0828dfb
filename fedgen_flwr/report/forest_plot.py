"""The estimates of `model=effects` with their intervals, as a forest plot."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedgen_flwr.report.drawing import COLOURS, Picture, drawable
from fedgen_flwr.report.effects import per_step
from fedgen_flwr.report.text import printable
from fedgen_flwr.results.cards import ModelCard

_MOST_ROWS = 60
_WIDEST_ODDS = 1e100  # a logarithmic axis overflows towards 1e300


def forest_plot(card: ModelCard) -> list[Picture]:
    """Return the plot of the effects that have an interval, if any has."""
    has_odds, estimated = bool(card.schema.classes), per_step(card).dropna(subset="p_value")
    shown, name = estimated, "odds ratio" if has_odds else "difference"
    if has_odds:
        shown = shown[(shown["low"] > 1 / _WIDEST_ODDS) & (shown["high"] < _WIDEST_ODDS)]
    shown = shown.iloc[:_MOST_ROWS]
    if shown.empty:
        return []
    value, low, high = shown[["effect", "low", "high"]].to_numpy().T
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
    axes.axvline(int(has_odds), linestyle=":", color="grey", linewidth=1)
    if has_odds:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if high.max() < 1000 * low.min() else (1,))
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    labels = [
        _label(printable(str(row.input)), printable(str(row.reference)))
        for row in shown.itertuples()
    ]
    names, fonts, remark = drawable(labels)
    axes.set_yticks(range(len(shown)), names, fontfamily=fonts)
    axes.set(xlabel=name, ylim=(len(shown) - 0.4, -0.6))
    caption = f"Each {name} with its 95% interval. The dotted line is no effect."
    if len(shown) < len(estimated):
        caption += f" It shows {len(shown)} of the {len(estimated)} estimates; the table has all."
    return [Picture("coefficients", figure, caption + remark)]


def _label(name: str, reference: str) -> str:
    """Shorten a long name in its middle, since the step or the category is at its end."""
    name = name if len(name) <= 36 else f"{name[:18]}…{name[-17:]}"
    return f"{name}\n(against {reference[:26]})" if reference else name
