"""The saved model in plain sentences: what it is, and the one guarantee that a user can quote.

Which bound leads follows from the keys alone. Taking the smallest would cost a share of delta.
"""

import math
from pathlib import PurePath
from typing import Any

import pandas as pd

from fedgen_flwr.analysis.drift import LEVEL
from fedgen_flwr.analysis.statistics import Sweep, number
from fedgen_flwr.analysis.stored_study import StoredStudy

_LEADING = ("holdout", "checkpoint")
_MODELS = {
    "svm": "a support vector machine",
    "logistic": "a logistic regression",
    "linear": "a linear regression",
    "mlp": "a multilayer perceptron",
}


def _value(results: StoredStudy, row: "pd.Series[Any]", key: str) -> Any:
    """Return what a key was in one run."""
    return row.get(key.replace("-", "_"), results.config[key])


def description(results: StoredStudy, row: "pd.Series[Any]") -> str:
    """Say which model a run trained, and on what."""
    if results.foreign:
        what = f"The model is the app's own, after round {row['rounds']} with {row['K']} clients."
        if results.foreign["source"] == "weights":
            weights, data = (PurePath(results.config[key]).name for key in ("init", "dataset"))
            what = (
                f"The model is {results.config['model']} with {weights}, scored on all of {data}."
            )
        return f"{what} Its risk is its {results.risk_kind}."
    card = results.card(row["run"])
    model = _MODELS.get(card.training.model, f"the model {card.training.model}")
    method = _value(results, row, "strategy")
    method = "an exact solver" if card.training.solver == "exact" else method
    rounds = f"{row['rounds']} round{'s' * int(row['rounds'] != 1)}"
    if pd.notna(row.get("checkpoint_round")):
        rounds = f"the first {row['checkpoint_round']:.0f} of {rounds}"
    source = PurePath(card.data.dataset)
    data = "your data" if source.parent.name == ".data" else source.name
    return (
        f"The saved model is {model}, trained by {method} in {rounds} on {row['train_rows']:,.0f} "
        f"rows of {data}, from {row['K']} client{'s' * int(row['K'] != 1)}."
    )


def guarantee(
    results: StoredStudy,
    row: "pd.Series[Any]",
    bounds: pd.DataFrame,
    withheld: list[dict[Any, Any]],
) -> list[str]:
    """Say what is certified of a run's model, allowing for its choice among the settings."""
    chosen = len(list(results.sweep.split(results.sweep.keys))) > 1
    tolerance = results.config.get("error-tolerance")
    errs = f"is off by more than {tolerance:g}" if tolerance else "errs"
    own_rows = "new rows from these clients"
    if _value(results, row, "population") == "test":
        own_rows = "new rows like the test split's"
    leading = dict.fromkeys(_LEADING, own_rows) | {
        "new-client-mean": "a new client's rows, on average"
    }

    sentences = []
    for bound in (b for b in bounds.to_dict("records") if b["name"] in leading):
        value, rows = bound["if_picked" if chosen else "value"], leading[bound["name"]]
        _, comma, conditions = bound["certifies"].partition(", ")
        sentences.append(
            f"With {100 * bound['confidence']:.12g}% confidence, this model {errs} on at most "
            f"{_percent(value)} of {rows}{comma}{conditions}."
        )
        if bound["vacuous"]:
            sentences[-1] += " Guessing would meet that bound."
    if not sentences and (reasons := [w for w in withheld if w["name"] in ("all", *_LEADING)]):
        sentences.append(f"This model has no certificate, because {reasons[0]['reason']}.")
    return sentences


def _percent(share: float) -> str:
    """Write an upper bound as a percentage, rounded up."""
    decimals = 1 if share >= 0.01 else 2
    return f"{math.ceil(100 * share * 10**decimals - 1e-9) / 10**decimals:.{decimals}f}%"


def drift(row: "pd.Series[Any]", setting: Sweep) -> list[str]:
    """Say whether a run's risk worsens with time, if that was tested."""
    if pd.isna(row.get("drift_p")):
        return []
    verdict = "The data drift" if row["drift_p"] < LEVEL else "No drift is shown"
    text = (
        f"{verdict}: each round's model has a risk on the latest rows that is "
        f"{number(abs(row['drift_rise']))} {'above' if row['drift_rise'] > 0 else 'below'} that on "
        f"the period right after its training (one-sided p = {row['drift_p']:.2g})."
    )
    if len(tests := setting.runs["drift_p"].dropna()) > 1:
        text += (
            f" {(tests < LEVEL).sum()} of {len(tests)} runs show a drift at the {LEVEL:.0%} level."
        )
    return [text]
