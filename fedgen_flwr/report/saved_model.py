"""What a paper says of the saved model and its data: coefficients, importances and the sites."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from clients.protocol.labels import group_words
from fedgen_flwr.analysis.statistics import number
from fedgen_flwr.report.blocks import Block, Record, cell, records_block
from fedgen_flwr.results.cards import ModelCard

_COVARIANCES = {
    "plain": "The intervals are the usual ones for independent rows.",
    "sandwich": "The intervals use the sandwich form, since rows have unequal weights.",
    "cluster": "The intervals use the sandwich form, with each {one}'s rows as a cluster.",
}


def coefficients_legend(card: ModelCard) -> str:
    """Say what the coefficients are, and how far they can be quoted."""
    text = "A coefficient is the effect of one more unit of its column, with the others held fixed."
    if len(card.schema.classes) == 2:
        text += f" It adds to the log odds of {card.schema.classes[1]!r}."
    rows = "all rows" if card.data.trains_on_slice else "one trial's training rows"
    text += (
        f" A category is compared with its column's reference. These are estimates from {rows}, "
        "and they show no cause."
    )
    return " ".join([text, *_caveats(card)])


def _caveats(card: ModelCard) -> Iterator[str]:
    if card.training.solver != "exact":
        yield "SGD stopped at these values, which need not be the best fit. Do not quote them."
    if not card.errors:
        return
    yield _COVARIANCES[card.errors.kind].format(one=group_words(card.data.group_column)[0])
    if card.task.classes and card.training.weight_decay:
        yield (
            f"The penalty weight-decay={card.training.weight_decay:g} makes them and the p-values "
            "approximate; weight-decay=0 gives the plain fit."
        )
    if card.data.min_count:
        yield "The cell rule has merged values that too few rows share."
    if not card.data.trains_on_slice:
        yield "To fit on every row, set held-out=0."


def coefficients_block(records: Sequence[Record], legend: str) -> Block:
    """Each coefficient or odds ratio, with its interval if it has one."""
    title = "The saved model's coefficients"
    if not records or "p_value" not in records[0]:
        return records_block(title, records, [legend])
    table = pd.DataFrame(records).astype({"p_value": float})
    names = [name for name in ("coefficient", "odds_ratio") if name in table]
    rows = [
        [
            row["input"],
            row["reference"],
            *(text for name in names for text in (cell(row[name]), _interval(row, name))),
            "< 0.001"
            if row["p_value"] < 0.001
            else "–"
            if np.isnan(row["p_value"])
            else f"{row['p_value']:.3f}",
        ]
        for row in table.to_dict("records")
    ]
    figures = [text for name in names for text in (name.replace("_", " "), "95% interval")]
    return Block(title, ["input", "reference", *figures, "p"], rows, [legend])


def _interval(row: Record, name: str) -> str:
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return "–" if pd.isna(low) else f"{number(low)} to {number(high)}"


def importance_block(table: pd.DataFrame) -> Block:
    """Each column's share of a forest's gain."""
    rows = [[name, f"{share:.1%}"] for name, share in table.itertuples(index=False)]
    legend = (
        "A column's importance is its share of the training loss that the splits removed. Columns "
        "that tell the same divide it, one with many values tends to get more, and it shows no "
        "cause."
    )
    return Block("Importance of the columns", ["column", "importance"], rows, [legend] * bool(rows))


def classes_block(table: pd.DataFrame) -> Block:
    """Each class's sensitivity and AUC, and the confusion matrix."""
    legend = (
        "These are means over the runs, on held-out rows. The AUC is each class's against the "
        "rest. The last columns divide each class's rows by what the model took them for."
    )
    return records_block("Classes", table.to_dict("records"), [legend])


def sites_block(table: pd.DataFrame) -> Block:
    """A row for each variable, and a column for each client."""
    if table.empty:
        return Block("")
    texts = table.assign(text=list(map(_described, table.to_dict("records"))))
    clients = list(dict.fromkeys(table["client"]))
    rows = [[str(name), *own["text"]] for name, own in texts.groupby("variable", sort=False)]
    legend = (
        "A number has its mean and, in brackets, its standard deviation. Shares are of all of a "
        "client's rows. A dash stands for a cell with too few people, or one that would give it "
        "away."
    )
    return Block("The clients' rows", ["", *clients], rows, [legend])


def _described(entry: Record) -> str:
    if pd.isna(value := entry["value"]):
        return "–"
    if entry["kind"] == "mean":
        digits = int(np.clip(2 - np.floor(np.log10(entry["deviation"] or 1)), 0, 12))
        return f"{value:,.{digits}f} ({entry['deviation']:,.{digits}f})"
    return f"{value:,.0f}" if entry["kind"] == "count" else f"{value:.1%}"
