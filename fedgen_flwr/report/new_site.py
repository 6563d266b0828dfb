"""The range for one new site, in words and as a table."""

import pandas as pd

from clients.protocol.data import NAMED_DATASETS
from fedgen_flwr.analysis import new_site
from fedgen_flwr.analysis.intervals import Estimate, number
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import Record, estimate_in
from fedgen_flwr.report.console import Block, table
from fedgen_flwr.results.summary import Headline
from fedgen_flwr.statistics.left_out import MEASURES

_APPROXIMATE = "Each site found that model by one Newton step, so it is an approximation."
_REFIT_INSTEAD = "To train a model without each site in turn, set unseen=each."
_NOT_UNDER_MASKS = (
    "Secure sums need every site in every total, so with them only an exact logistic or linear "
    "regression has such a range."
)


def on_a_new_site(
    results: StoredStudy, runs: pd.DataFrame, say: Amounts, labels: Record
) -> Headline:
    """Return the headline's part on one new site, for the runs of the setting with `labels`."""
    if not (records := new_site.ranges(results, runs)):
        return {}
    first, sites = records[0], new_site.sites_left_out(results, runs)
    if not first["withheld"]:
        sentences = _range(records, say, f" ({label(labels)})" if labels else "")
        if first["method"] == new_site.ONE_STEP and results.summary["classes"]:
            sentences.append(_APPROXIMATE)
    elif results.config["dataset"] in NAMED_DATASETS:  # their studies are seldom about that
        return {}
    else:
        is_masked = results.value_in(runs.iloc[0], "secure-sums") is True
        sentences = _why_none(first, is_masked=is_masked)
        sites = sites if first["method"] == new_site.REFIT else []
    return {"new_site": records, "new_site_finding": sentences, "sites_left_out": sites}


def _why_none(record: Record, *, is_masked: bool) -> list[str]:
    none = "There is no range for one new site"
    if record["withheld"] == new_site.NOT_LEFT_OUT:
        remedy = _NOT_UNDER_MASKS if is_masked else _REFIT_INSTEAD
        return [f"{none}, because that takes four sites that were each left out of a run.", remedy]
    if record["withheld"] == new_site.TOO_FAR:
        reason = (
            f"{none}. Without one of the sites, the model would change so much that the site "
            "cannot work that model out by itself. That happens where sites differ much, or where "
            "they have few rows for their inputs."
        )
        return [reason] if is_masked else [reason, _REFIT_INSTEAD]
    if record["method"] == new_site.ONE_STEP:
        return [f"{none}, because fewer than four sites have enough people of each class."]
    return [f"{none}, because that takes at least four sites."]


def _range(records: list[Record], say: Amounts, where: str) -> list[str]:
    phrases = {
        "risk": f"{'an' if say.is_rate() else 'a'} {say.noun} of {{}}",
        "auc": "an AUC of {}",
        "observed_over_expected": "{} times as many events as are predicted",
    }
    said = [record for record in records if record["measure"] in phrases]
    *first, last = (phrases[one["measure"]].format(_figures(one, say)[1]) for one in said)
    expected = f"{', '.join(first)} and {last}" if first else last
    counts = [record["sites"] for record in said]
    sites = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else counts[0]
    subject = "Each is" if first else "That is"
    return [
        f"At one new site, expect {expected}{where}.",
        f"{subject} a 95% range, estimated from {sites} sites that were each scored by a model "
        "trained without them. It assumes a site like these, and is no guarantee.",
    ]


def _figures(record: Record, say: Amounts) -> tuple[str, str]:
    """Write a typical site's figure, and the range."""
    found = Estimate(record["typical"], record["low"], record["high"])
    if record["measure"] == "risk":
        reach = min(found.mean - found.low, found.high - found.mean)
        typical, low, high = (say.plain(value, reach) for value in found.figures)
    else:
        precision = 0.01 if found.high - found.low < 0.05 or 0.995 < found.high < 1 else 0.1
        typical, low, high = (number(value, precision) for value in found.figures)
    return typical, f"{low} to {high}"


def new_site_block(headline: Headline, say: Amounts) -> Block:
    """The range of each measure; nothing where there is none."""
    rows = []
    for record in headline.get("new_site", ()):
        if not record["withheld"]:
            typical, ends = _figures(record, say)
            figures = {"a typical site": typical, "95% range": ends, "sites": record["sites"]}
            rows.append({"measure": say.name(record["measure"])} | figures)
    lines = []
    if any(record["measure"] == "calibration_slope" for record in headline.get("new_site", ())):
        lines.append("The calibration slope and observed over expected are ideally 1.")
    if len({row["sites"] for row in rows}) > 1:
        lines.append(
            "A site with few people of a class counts in the error alone. If many do, observed "
            "over expected has no range, since that of the others would be too high."
        )
    return table("One new site", rows, *lines)


def sites_left_out_block(headline: Headline, say: Amounts) -> Block:
    """Each site's figures under the model that was trained without it."""
    rows = [
        {"site": record["site"]}
        | {name: say.cell(estimate_in(record, name), name) for name in MEASURES if name in record}
        for record in headline.get("sites_left_out", ())
    ]
    legend = (
        "Each ± or range is a 95% interval for that site. A site with few people of a class lacks "
        "some figures, or its row."
    )
    return table("Each site, left out", rows, legend, heading=say.name)
