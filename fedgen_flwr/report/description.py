"""The saved model in a sentence or two: what it is, and what it was trained on."""

from pathlib import PurePath
from typing import Any

import pandas as pd

from clients.protocol.errors import as_typed
from clients.protocol.labels import group_words
from clients.protocol.specs import NAMED_DATASETS
from fedgen_flwr.analysis.claims import Scope
from fedgen_flwr.analysis.stored_study import StoredStudy


def description(results: StoredStudy, row: "pd.Series[Any]", scope: Scope) -> str:
    """Say which model a run trained, and on what."""
    if results.foreign:
        return _foreign_description(results, row)
    card = results.card(row["run"])
    model = card.title or card.family.title or f"the model {card.training.model}"
    method = results.value_in(row, "strategy")
    method = card.family.fitted_by if card.training.solver == "exact" else method
    rounds = f"{row['rounds']} round{'s' * int(row['rounds'] != 1)}"
    if pd.notna(row.get("checkpoint_round")):
        rounds = f"the first {row['checkpoint_round']:.0f} of {rounds}"
    source = PurePath(card.data.dataset)
    data = "your data" if source.parent.name == ".data" else source.name
    clients = f"{scope.clients} client{'s' * (scope.clients != 1)}"
    if scope.trained < scope.clients:
        clients = f"{scope.trained} of the {clients}"
    rows = group_words(scope.group_column)[1] if scope.group_column else "rows"
    text = (
        f"The saved model is {model}, trained by {method} in {rounds} on {row['train_rows']:,.0f} "
        f"{rows} of {data}, from {clients}."
    )
    has_positive = card.data.dataset not in NAMED_DATASETS or results.summary.get("metrics")
    if len(card.schema.classes) == 2 and has_positive:
        other, positive = card.schema.classes
        turned = as_typed("classes", f"{positive} vs {other}")
        text += f" The positive class is {positive!r}; {turned} turns that round."
    return text


def _foreign_description(results: StoredStudy, row: "pd.Series[Any]") -> str:
    after = f"after round {row['rounds']} with {row['K']} clients"
    what = f"The model is the app's own, {after}."
    if results.foreign["source"] == "weights":
        weights, data = (PurePath(results.config[key]).name for key in ("init", "dataset"))
        what = f"The model is {results.config['model']} with {weights}, scored on all of {data}."
    if results.foreign.get("personal"):
        return (
            f"Each client scores its own model: the app's {after}, together with what the client "
            f"keeps. No figure is about the global model. The risk is the {results.risk_kind}."
        )
    kind = results.risk_kind
    return f"{what} Its risk is {kind if kind.startswith('1') else f'its {kind}'}."
