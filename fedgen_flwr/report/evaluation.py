"""What `fedgen evaluate` has found, in words."""

from typing import Any

from fedgen_flwr.report.amounts import ERROR_RATE, Amounts
from fedgen_flwr.report.blocks import estimate_in
from fedgen_flwr.report.console import Block, table


def _amounts(found: dict[str, Any]) -> Amounts:
    kind = ERROR_RATE if "commonest_class_risk" in found else "squared error"
    return Amounts(kind, found.get("unit", "rows"))


def sentences(found: dict[str, Any]) -> list[str]:
    """Say what the risk is, what guessing gives, and how many rows a narrower interval needs."""
    say, counted = _amounts(found), f"{found['rows']:,} rows"
    kind = "exact" if found["exact"] else "approximate"
    if "groups" in found:
        counted = f"{found['groups']:,} groups with {counted}, as a mean over the groups"
        kind = "conservative" if say.is_rate() else kind
    reach = (found["high"] - found["low"]) / 2
    risk, low, high = (say.plain(found[name], reach) for name in ("risk", "low", "high"))
    text = [
        f"The {say.noun} on {counted} is {risk} ({kind} 95% interval: {low} to {high}, if they are "
        "new to the model)."
    ]
    if say.is_rate():
        guess = say.plain(found["commonest_class_risk"])
        text.append(f"Always guessing their commonest class is wrong for {guess}.")
    width = say.plain(found["width"], sign=" points")
    return [*text, f"An interval {width} wide needs about {found['rows_needed']:,} {say.unit}."]


def metrics_block(found: dict[str, Any]) -> Block:
    """The metrics with their intervals. Two classes of images have only their two rates."""
    rates = ("sensitivity", "specificity")
    metrics: dict[str, float] = found["metrics"] or {n: found[n] for n in rates if n in found}
    say = _amounts(found)
    rows = [
        {"measure": say.name(name), "on these rows": estimate_in(metrics, name)}
        for name in metrics
        if not name.endswith(("_low", "_high"))
    ]
    legend = ["Each ± or range is a 95% interval."] if found["metrics"] else []
    if "positive_class" in found:
        legend.append(f"The positive class is {found['positive_class']!r}.")
    return table("Other measures", rows, " ".join(legend))
