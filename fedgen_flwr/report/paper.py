"""The tables that a paper would print: methods, tuned values, studies, weights and sites."""

import math
from collections.abc import Sequence

import pandas as pd

from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import Record, estimate_in, key_cell, key_cells, records_block
from fedgen_flwr.report.console import Block, table
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.statistics.site_table import decimals_for

_FIGURES = (
    "population_risk", "generalization_error", "unseen_risk", "sound_risk", "worst_tenth_risk",
    "global_risk", "population_auc", "alone_risk", "pooled_risk",
)  # fmt: skip
_HEADINGS = {f"{figure}_difference": "difference" for figure in _FIGURES}
_HEADINGS["generalization_error"] = "generalization error"
_OF_EFFECTS = [
    "odds_ratio", "odds_ratio_low", "odds_ratio_high", "standard_error", "coefficient_low",
    "coefficient_high", "p_value",
]  # fmt: skip

_MEANS = "A number has its mean and, in brackets, its standard deviation."
_DASHES = "A dash stands for a cell with too few people, or one that would give it away"


def _estimates(record: Record, say: Amounts) -> dict[str, str]:
    """Write a record's figures, each followed by its difference."""
    return {
        column: say.cell(estimate_in(record, column), figure)
        for figure in _FIGURES
        for column in (figure, f"{figure}_difference")
        if column in record
    }


def methods_block(records: Sequence[Record], swept: Sequence[str], say: Amounts) -> Block:
    """Each method's risks, its differences from the first, and how soon it gets to a target."""
    if len(records) < 2:
        return Block()
    rows = []
    for record in records:
        rounds = None if record["rounds_to_target"] == math.inf else record["rounds_to_target"]
        costs = {
            f"rounds to {say.plain(record['target'])}": key_cell(rounds),
            "MB sent": f"{record['megabytes']:.3g}",
        }
        rows.append(key_cells(record, swept) | _estimates(record, say) | costs)
    lines = [
        "A difference is from the first method, trial by trial. Its interval is widened so that "
        "all of them hold together with 95% (Bonferroni). The rounds are the median of the first "
        "evaluated round at or below that error, or a dash if half of the trials never get there. "
        "The megabytes count both directions."
    ]
    if "global_risk" in records[0]:
        lines.append(
            "For a personalised method, the global model has a column, and the other figures "
            "are those of the clients' own models. An unseen client makes its own on half of its "
            "rows, and is scored on the rest. The global model is the one that is saved and "
            "certified."
        )
    return table("Methods", rows, *lines, heading=lambda name: _HEADINGS.get(name, say.name(name)))


def picks_block(records: Sequence[Record]) -> Block:
    """What `tune` picked."""
    rows = [
        {
            "setting": record["setting"] or "all",
            "key": record["key"],
            "picked": ", ".join(
                f"{key_cell(value)} ({count}×)" for value, count in record["picks"]
            ),
            "edge of the grid": f"at the {record['edge']} value" if record["edge"] else "",
        }
        for record in records
    ]
    lines = ["Each trial picks anew, on validation rows that no error above counts."]
    if any(record["edge"] for record in records):
        lines.append(
            "Where most picks lie at an edge of the grid, try values beyond that edge: give "
            "`fedgen resume` the key with its stored values and the new ones."
        )
    return table("Tuning", rows, *lines)


def studies_block(records: Sequence[Record], say: Amounts) -> Block:
    """Several studies, with their differences from the first."""
    rows = []
    for record in records:
        how = {True: "paired", False: "not paired"}.get(record["paired"], "")
        versus = f"{record['versus']}, {how}".removeprefix(", ") if how else ""
        names = key_cells(record, (key for key in ("study", "setting", "R") if key in record))
        rows.append(
            names | _estimates(record, say) | {"against": versus, "trials": record["trials"]}
        )
    lines = [f"Each ± is a 95% interval, and each difference is from {records[0]['study']}."]
    if any(record["paired"] is False for record in records):
        lines.append(
            "Studies that are not paired had other data, clients, n, seed or validation rows, or "
            "are measured apps, whose rows FedGen does not see. Their difference includes any "
            "effect of that, and has Welch's interval."
        )
    return table("Studies", rows, *lines, heading=lambda name: _HEADINGS.get(name, say.name(name)))


def weights_legend(card: ModelCard) -> str:
    """Say what a prediction model's weights are, and what they are not."""
    text = "A weight is what one more unit of its column adds to the prediction"
    if len(card.schema.classes) == 2:
        text += f", in log odds of {card.schema.classes[1]!r}"
    return (
        f"{text}. A category is compared with its column's reference. Weights are not effects, and "
        "can even have the opposite sign: the model knows nothing of the sites, fills in gaps, and "
        "may be penalised. To estimate effects, with intervals, run the study with model=effects."
    )


def weights_block(records: Sequence[Record], legend: str) -> Block:
    """A linear model's weights, without the odds ratios and intervals that suggest effects."""
    weights = pd.DataFrame(records).rename(columns={"coefficient": "weight"})
    shown = weights.drop(columns=_OF_EFFECTS, errors="ignore")
    return records_block("The saved model's weights, which are not effects", shown, legend)


def importance_block(shares: pd.DataFrame) -> Block:
    """Each column's share of a forest's gain."""
    rows = [{"column": name, "importance": f"{share:.1%}"} for name, share in shares.to_numpy()]
    legend = (
        "A column's importance is its share of the training loss that the splits removed. Columns "
        "that tell the same divide it, one with many values tends to get more, and it shows no "
        "cause."
    )
    return table("Importance of the columns", rows, legend)


def classes_block(classes: pd.DataFrame) -> Block:
    """Each class's sensitivity and AUC, and the confusion matrix."""
    legend = (
        "These are means over the runs, on held-out rows. The AUC is each class's against the "
        "rest. The last columns divide each class's rows by what the model took them for."
    )
    return records_block("Classes", classes, legend)


def sites_block(sites: pd.DataFrame) -> Block:
    """A row for each variable, and a column for each client."""
    legend = f"{_MEANS} Shares are of all of a client's rows. {_DASHES}."
    return table("The clients' rows", _by_variable(sites, "client"), legend, heading=str)


def patients_block(patients: pd.DataFrame) -> Block:
    """A row for each variable, and a column for all sites' people and for each outcome."""
    legend = (
        f"These are all the people of the sites that trained, each with their first row. {_MEANS} "
        f"{_DASHES}, or would tell one site's outcomes."
    )
    return table("The people of all sites", _by_variable(patients, "group"), legend, heading=str)


def _by_variable(entries: pd.DataFrame, heading: str) -> list[dict[str, str]]:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for entry in entries.to_dict("records"):
        name = entry["variable"]  # a column may be called 'rows', as their count is
        row = rows.setdefault((name, entry["kind"]), {"": name})
        row[entry[heading]] = _described(entry)
    return list(rows.values())


def _described(entry: Record) -> str:
    if pd.isna(value := entry["value"]):
        return "–"
    if entry["kind"] == "mean":
        digits = decimals_for(entry["deviation"])
        return f"{value:,.{digits}f} ({entry['deviation']:,.{digits}f})"
    if entry["kind"] == "count":
        return f"{value:,.0f}"
    return f"{entry['count']:,.0f} ({value:.1%})" if "count" in entry else f"{value:.1%}"
