"""The saved model in plain sentences: what it is, and the one guarantee that a user can quote.

Which bound leads follows from the keys alone. Taking the smallest would cost a share of delta.
"""

import math
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import pandas as pd

from clients.protocol.errors import as_typed
from clients.protocol.rules import EDITIONS
from clients.protocol.specs import NAMED_DATASETS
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
_WEIGHTINGS = {
    "": "",
    "equal": ", when every client counts the same whatever its size",
    "size": ", when each client counts by its number of training rows",
}


@dataclass(frozen=True)
class Scope:
    """Which clients a run's population risk is about, and how much each counts.

    Attributes:
        clients, trained: How many the run has, and how many of them were ever drawn.
        covers_all: Whether those that were never drawn are in the risk.
        weighting: 'equal' or 'size'; '' where the clients are alike in size or there is one.
    """

    clients: int
    trained: int
    covers_all: bool
    weighting: Literal["", "equal", "size"]


def scope_of(results: StoredStudy, row: "pd.Series[Any]") -> Scope:
    """Work out a run's scope from what it did, and not from what its keys say."""
    own = results.clients[results.clients["run"] == row["run"]].query("role == 'participant'")
    if results.foreign:
        return Scope(len(own), len(own), True, "equal" if len(own) > 1 else "")
    card = results.card(row["run"])
    planned = card.trained_on[-1]
    by_size = results.value_in(row, "weights") == "size"
    weighting: Literal["", "equal", "size"] = "size" if by_size and not planned.deal.n else "equal"
    if len(own) == 1 or planned.deal.partition in ("iid", "dirichlet"):
        weighting = ""
    trained = int((own["train_rows"] > 0).sum()) + int(row["lost_clients"])
    covers_all = card.data.edition.counts_undrawn_clients and planned.deal.population != "test"
    return Scope(len(own), min(trained, len(own)), covers_all or trained >= len(own), weighting)


def description(results: StoredStudy, row: "pd.Series[Any]", scope: Scope) -> str:
    """Say which model a run trained, and on what."""
    if results.foreign:
        return _foreign_description(results, row)
    card = results.card(row["run"])
    model = _MODELS.get(card.training.model, f"the model {card.training.model}")
    method = results.value_in(row, "strategy")
    method = "an exact solver" if card.training.solver == "exact" else method
    rounds = f"{row['rounds']} round{'s' * int(row['rounds'] != 1)}"
    if pd.notna(row.get("checkpoint_round")):
        rounds = f"the first {row['checkpoint_round']:.0f} of {rounds}"
    source = PurePath(card.data.dataset)
    data = "your data" if source.parent.name == ".data" else source.name
    clients = f"{scope.clients} client{'s' * (scope.clients != 1)}"
    if scope.trained < scope.clients:
        clients = f"{scope.trained} of the {clients}"
    text = (
        f"The saved model is {model}, trained by {method} in {rounds} on {row['train_rows']:,.0f} "
        f"rows of {data}, from {clients}."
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


def weighting(scope: Scope) -> list[str]:
    """Say what a reader would not expect of the risks' clients."""
    found = []
    if scope.weighting == "equal":
        found.append("Every client counts the same in these risks, whatever its size.")
    if undrawn := scope.clients - scope.trained:
        fate = "They are in no risk."
        if scope.covers_all:
            fate = "They count in the risk on new data, and so in the generalization error."
        found.append(
            f"In the saved model's run, {undrawn} of the {scope.clients} clients were never drawn. "
            f"{fate}"
        )
    return found


def repeats(results: StoredStudy) -> list[str]:
    """Say what the risks are about where the rows are not independent."""
    found = {} if results.foreign else results.summary.get("repeats", {})
    if name := found.get("identifier"):
        return [
            f"The held-out rows share values of {name!r} with the training rows, so the risk for a "
            f"new {name!r} may be far higher."
        ]
    if _counts_copies_once(results):
        return ["Copies of a row count once in these risks."]
    return ["Copies of training rows are among the held-out rows."] if found.get("copies") else []


def guarantee(
    results: StoredStudy,
    row: "pd.Series[Any]",
    scope: Scope,
    bounds: pd.DataFrame,
    withheld: list[dict[Any, Any]],
) -> list[str]:
    """Say what is certified of a run's model, allowing for its choice among the settings."""
    chosen = len(list(results.sweep.split(results.sweep.keys))) > 1
    tolerance = results.config.get("error-tolerance")
    errs = f"is off by more than {tolerance:g}" if tolerance else "errs"
    model = "a client's own model" if results.foreign.get("personal") else "this model"
    rows = "distinct rows" if _counts_copies_once(results) else "rows"
    leading = dict.fromkeys(_LEADING, _own_rows(results, row, scope, rows)) | {
        "new-client-mean": f"a new client's {rows}, on average"
    }

    sentences = []
    for bound in (b for b in bounds.to_dict("records") if b["name"] in leading):
        value = bound["if_picked" if chosen else "value"]
        _, comma, conditions = bound["certifies"].partition(", ")
        sentences.append(
            f"With {100 * bound['confidence']:.12g}% confidence, {model} {errs} on at most "
            f"{_percent(value)} of {leading[bound['name']]}{comma}{conditions}."
        )
        guess = np.nan if tolerance else row.get("guess_risk", np.nan)
        if value >= guess:
            sentences[-1] += (
                " That bound is no better than always guessing the commonest class, which errs on "
                f"{guess:.1%} of the held-out rows."
            )
        elif value >= 1:
            sentences[-1] += " Any model meets that bound."
    if not sentences and (reasons := [w for w in withheld if w["name"] in ("all", *_LEADING)]):
        sentences.append(f"This model has no certificate, because {reasons[0]['reason']}.")
    return sentences


def _counts_copies_once(results: StoredStudy) -> bool:
    copies = results.summary.get("repeats", {}).get("copies")
    return bool(copies) and EDITIONS[results.config["rules"]].guards_against_repeats


def _own_rows(results: StoredStudy, row: "pd.Series[Any]", scope: Scope, rows: str) -> str:
    if results.value_in(row, "population") == "test":
        return f"new {rows} like the test split's"
    clients = "these clients" if scope.trained == scope.clients else f"all {scope.clients} clients"
    if not scope.covers_all:
        clients = f"the clients that were drawn ({scope.trained} of {scope.clients})"
    return f"new {rows} from {clients}{_WEIGHTINGS[scope.weighting]}"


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
