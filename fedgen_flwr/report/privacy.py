"""A model's differential privacy in words: what is protected, and what is not."""

import math
from typing import Any

import pandas as pd

from fedgen_flwr.analysis.claims import is_picked_without_noise
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.results.cards import ModelCard, Privacy

_FIX_THE_PICK = "For a model with an ε, run the study again with the one setting that you want."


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
    return [protection(card), f"That does not cover {not_covered(card)}."]


def saved_privacy(results: StoredStudy, run: int) -> Privacy | None:
    """Return the ε that the saved model's file has, if any."""
    return None if is_picked_without_noise(results, run) else results.card(run).privacy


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


def protection(card: ModelCard) -> str:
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
