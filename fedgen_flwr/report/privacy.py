"""A model's differential privacy in words: what is protected, and what is not."""

import math
from typing import Any

import pandas as pd

from clients.protocol.labels import group_words
from fedgen_flwr.analysis.claims import is_picked_without_noise
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.results.cards import ModelCard

_NOT_COVERED = (
    "That does not cover the reported figures, the other files in the results folder, the rows "
    "that were held out, validated or reserved for scaling (also for a first model), the counts of "
    "rows, or the table's form (its categories, which columns have gaps, and the order of the "
    "classes); and the noise is floating-point."
)


def on_privacy(results: StoredStudy, row: "pd.Series[Any]") -> list[str]:
    """Say what the saved model's ε covers, or why it has none."""
    if not results.is_private:
        return []
    card = results.card(row["run"])
    if float(results.value_in(row, "epsilon")) == math.inf:
        return ["The saved model is not private, because the first value of epsilon is inf."]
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
            "without noise. Pick with tune=KEY, whose cost FedGen counts."
        ]
    return [protection(card), _NOT_COVERED]


def protection(card: ModelCard) -> str:
    """Word a private model's guarantee."""
    assert card.privacy
    epsilon, delta = _rounded_up(card.privacy.epsilon), _rounded_up(card.privacy.delta)
    unit = "any one training row"
    if column := card.data.group_column:
        unit = f"all training rows of any one {group_words(column)[0]} at one client"
    runs = f", counting all {card.privacy.runs} runs that shaped it" * (card.privacy.runs > 1)
    given = ", if its first model never met these rows" * card.privacy.rests_on_statement
    factor = f"{_rounded_up(math.exp(epsilon)):g}" if epsilon < 20 else f"exp({epsilon:g})"
    return (
        f"The saved model is differentially private, with ε = {epsilon:g} and δ = {delta:g}{runs}"
        f"{given}: apart from δ, no outcome is more than {factor} times as likely as if {unit} had "
        "contributed nothing."
    )


def _rounded_up(value: float) -> float:
    """Keep three digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(value / unit - 1e-6) * unit
