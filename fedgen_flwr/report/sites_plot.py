"""The forest plot of the sites that were left out, with the range for a new one."""

from collections.abc import Iterator

import pandas as pd

from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.drawing import COLOURS, label_axis
from fedgen_flwr.report.picture import Picture
from fedgen_flwr.report.selection import quantity
from fedgen_flwr.results.summary import Headline

_IDEALLY_ONE = ("calibration_slope", "observed_over_expected")


def sites_plot(headline: Headline) -> Iterator[Picture]:
    """Yield the plot, if the study has a range and figures by site."""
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
    names, fonts = picture.drawable([*sites["site"], "a new site"])
    for axes, record in zip(picture.panels, new, strict=True):
        measure = record["measure"]
        mean, low, high = sites[[measure, f"{measure}_low", f"{measure}_high"]].to_numpy(float).T
        axes.hlines(sites.index, low, high, color=COLOURS[0])
        axes.plot(mean, sites.index, "s", color=COLOURS[0], markersize=4)
        axes.hlines(len(sites), record["low"], record["high"], color=COLOURS[1], linewidth=3)
        axes.plot(record["typical"], len(sites), "D", color=COLOURS[1])
        axes.set_yticks(range(len(names)), names, fontfamily=fonts)
        axes.set_ylim(len(sites) + 0.6, -0.6)
        label_axis(axes.xaxis, quantity(measure, say))
        if measure in _IDEALLY_ONE:
            axes.axvline(1, linestyle=":", color="grey", linewidth=1)
    yield picture
