"""What a paper says of the saved model and its data: weights, importances and the sites."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedgen_flwr.report.blocks import Block, Record, records_block
from fedgen_flwr.results.cards import ModelCard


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
    """A linear model's weights."""
    if not records:
        return Block("")
    table = pd.DataFrame(records).rename(columns={"coefficient": "weight"})
    shown = table.filter(regex="^(input|weight|reference|class .*)$").to_dict("records")
    return records_block("The saved model's weights, which are not effects", shown, [legend])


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
