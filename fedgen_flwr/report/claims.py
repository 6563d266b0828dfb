"""Claims in words: what a model's bounds and its differential privacy cover, true as quoted."""

import math
from typing import Any

import pandas as pd

from clients.protocol.data import Repeats
from fedgen_flwr.analysis.claims import (
    Scope,
    is_picked,
    is_picked_without_noise,
    leading_bounds,
    scope_of,
)
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.new_client import QUANTILE
from fedgen_flwr.results.cards import ModelCard

_WEIGHTINGS = {
    "": "",
    "equal": ", when every client counts the same whatever its size",
    "size": ", when each client counts by its number of training {rows}",
}
_ASSUMPTIONS = {
    "": "",
    "new rows": ", if those rows played no part in its training, which FedGen cannot check",
    "random nodes": ", if these nodes are a random sample of such clients",
    "random new clients": (
        ", if these clients are a random sample and none took part in its training"
    ),
}
_UNLIKE_THE_TEST_SPLIT = "on new rows like the training split's, not the test split's"
_FIX_THE_PICK = "For a model with an ε, run the study again with the one setting that you want."


def guarantees(results: StoredStudy, row: "pd.Series[Any]") -> list[str]:
    """Word the leading bounds of a run's model, so that each is true as quoted."""
    model = "a client's own model" if results.foreign.get("personal") else "this model"
    found = []
    for bound in leading_bounds(results, row["run"]):
        about, value = About.in_row(bound), bound["if_picked" if is_picked(results) else "value"]
        errs = f"is off by more than {about.tolerance:g}" if about.tolerance else "errs"
        where = "on held-out rows"
        if about.quantity == "mean":
            where = "at the clients that never trained, each counting the same"
        rows = _rows(about, scope_of(results, row))
        text = (
            f"With {100 * bound['confidence']:.12g}% confidence, {model} {errs} on at most "
            f"{_percent(value)} of {rows}{_conditions(about)}. Its own measured "
            f"share is {bound['empirical']:.1%}, {where}."
        )
        if value >= (guess := row.get(about.guess_column, math.nan)):
            text += (
                " The bound is no better than always guessing the commonest class, which errs on "
                f"{guess:.1%} there."
            )
        elif value >= 1:
            text += " Any model meets that bound."
        found.append(text)
    return found


def _percent(share: float) -> str:
    """Write an upper bound as a percentage, rounded up."""
    decimals = 1 if share >= 0.01 else 2
    return f"{math.ceil(100 * share * 10**decimals - 1e-9) / 10**decimals:.{decimals}f}%"


def _rows(about: About, scope: Scope) -> str:
    """Say which new rows a leading bound is about, and how they are weighted."""
    unit = "groups" if about.group_column else "rows"
    rows = f"distinct {unit}" if about.distinct else unit
    if about.rows == "test split" and about.quantity != "mean":
        return f"new {rows} like the test split's"
    clients = "these clients" if scope.trained == scope.clients else f"all {scope.clients} clients"
    if not scope.covers_all:
        clients = f"the clients that were drawn ({scope.trained} of {scope.clients})"
    elif scope.faulty:
        clients = f"all {scope.clients} clients, of which {scope.faulty} misbehaved in the training"
    weighting = _WEIGHTINGS[scope.weighting].format(rows=unit)
    text = f"new {rows} from {clients}{weighting}"
    if about.quantity == "mean":
        text, weighting = f"a new client's {rows}, on average", ""
    if not about.group_column:
        return text
    return (
        f"the rows of {text}, {'and within a client' if weighting else 'when'} every group counts "
        "the same"
    )


def _conditions(about: About) -> str:
    clauses = (
        (about.class_mix, f", at the mix of classes of each client's {about.class_mix} rows"),
        (about.larger_than, f", among clients with over {about.larger_than:.0f} rows"),
        (about.quantity == "noisy", ", if noise is added to the weights for each prediction"),
        (about.quantity == "over noise", ", averaged over the update noise"),
        (about.assumes, _ASSUMPTIONS[about.assumes]),
        (about.proviso, f" ({about.proviso})"),
        (about.groups_may_overlap, ", if no group is at two clients"),
    )
    return "".join(clause for applies, clause in clauses if applies)


def what_it_bounds(about: About) -> str:
    """Return the column `certifies` of certificates.csv."""
    risk = f"share of errors above {about.tolerance:g}" if about.tolerance else "risk"
    what = {
        "own": f"population {risk}",
        "test split": f"{risk} on the test split's distribution",
        "training split": f"{risk} {_UNLIKE_THE_TEST_SPLIT}",
    }[about.rows]
    if about.quantity == "mean":
        what = f"a new client's expected {risk}"
    elif about.quantity == "quantile":
        what = f"the {risk} that {QUANTILE:.0%} of new clients measure on their own rows"
    elif about.quantity == "expected gap":
        what = "generalization error in expectation over data and training, not in this run"
        what += "" if about.rows == "own" else f"; {_UNLIKE_THE_TEST_SPLIT}"
    if about.group_column:
        what += ", as a mean over groups"
    if about.distinct:
        what = f"on distinct rows: {what}"
    if about.drawn_only:
        what = f"for the clients that were drawn: {what}"
    return what + _conditions(about)


def on_clients(scope: Scope) -> list[str]:
    """Say what a reader would not expect of the clients in the risks."""
    found = []
    if scope.weighting == "equal":
        found.append("Every client counts the same in these figures, whatever its size.")
    if undrawn := scope.clients - scope.trained:
        fate = "They are in no figure."
        if scope.covers_all:
            fate = "They count in the error on new data, and so in the generalization error."
        never = "never trained" if scope.faulty else "were never drawn"
        found.append(
            f"In the saved model's run, {undrawn} of the {scope.clients} clients {never}. {fate}"
        )
    return found


def on_faults(results: StoredStudy) -> list[str]:
    """Say whom the risks are about, if some run of the study has faulty clients."""
    text = (
        "A fault acts on the training alone: the errors cover faulty clients like all others, on "
        "rows with their true labels. The sound clients are those without the fault."
    )
    return [text] if "is_faulty" in results.clients else []


def on_rows(results: StoredStudy) -> list[str]:
    """Say what the risks are about where the rows are not independent."""
    repeats = Repeats(**results.summary.get("repeats", {}))
    if name := repeats.identifier:
        return [
            f"Several rows share each value of {name!r}, so the error for a new {name!r} may be "
            "far higher."
        ]
    if column := results.config.get("group-column"):
        return [
            f"A group is all rows with one {column!r}. New data are the rows of new "
            "groups, and one with many rows counts no more."
        ]
    how = "separately" if repeats.are_kept or results.foreign else "once"
    return [f"Copies of a row count {how} in these figures."] if repeats.copies else []


def on_privacy(results: StoredStudy, row: "pd.Series[Any]") -> list[str]:
    """Say what the saved model's ε covers, or why it has none."""
    if not results.is_private:
        return []
    card = results.card(row["run"])
    if float(results.value_in(row, "epsilon")) == math.inf:
        return ["The saved model is not private, because the first value of epsilon is inf."]
    if not card.privacy and results.tuned:
        return [
            "The saved model has no ε, because tune picked it by validation rows, which have no "
            f"noise. {_FIX_THE_PICK}"
        ]
    if not card.privacy:
        remedy = "If it never met them, set independent-init=true."
        remedy = "Leave init out." if results.config["independent-init"] else remedy
        return [
            "The saved model has no ε, because its first model may have been trained or picked on "
            f"these rows without noise. {remedy}"
        ]
    if is_picked_without_noise(results, row["run"]):
        return [
            "The saved model has no ε, because its run was picked by risks that read the rows "
            f"without noise. {_FIX_THE_PICK}"
        ]
    return [_protection(card), f"That does not cover {not_covered(card)}."]


def not_covered(card: ModelCard) -> str:
    """List what a private model's ε says nothing of."""
    assert card.privacy
    first = "the data dictionary, the keys" if card.data.dictionary else "the keys"
    if not card.privacy.covers_the_file:
        first = (
            "the model's scaling, categories and order of classes, which come from the rows "
            "without noise, any pick that was made on validation rows"
        )
    return (
        f"{first}, the counts of rows, the reported figures, or the other files in the results "
        "folder; nor attacks on floating-point noise"
    )


def _protection(card: ModelCard) -> str:
    """Word a private model's guarantee."""
    assert card.privacy
    epsilon, delta = rounded_up(card.privacy.epsilon), rounded_up(card.privacy.delta)
    unit = "any one training row"
    if card.data.group_column:
        unit = "all training rows of any one group at one client"
    runs = (
        f", counting all {card.privacy.runs} runs that shaped it" if card.privacy.runs > 1 else ""
    )
    given = ", if its first model never met these rows" if card.privacy.rests_on_statement else ""
    factor = f"{rounded_up(math.exp(epsilon)):g}" if epsilon < 20 else f"exp({epsilon:g})"
    return (
        f"The saved model is differentially private, with ε = {epsilon:g} and δ = {delta:g}{runs}"
        f"{given}: apart from δ, no outcome is more than {factor} times as likely as if {unit} had "
        "contributed nothing."
    )


def rounded_up(value: float) -> float:
    """Keep three digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(value / unit - 1e-6) * unit
