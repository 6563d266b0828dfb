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
    "that were held out, validated or reserved for scaling, the counts of rows, or the lists of "
    "columns, categories and classes; and the noise is floating-point."
)


def on_privacy(results: StoredStudy, row: "pd.Series[Any]") -> list[str]:
    """Say what the saved model's ε covers, or why it has none."""
    if not results.is_private:
        return []
    card = results.card(row["run"])
    if float(results.value_in(row, "epsilon")) == math.inf:
        return ["The saved model is not private, because the first value of epsilon is inf."]
    if not card.privacy:
        return [
            "The saved model has no ε, because its first model may have learned from these rows "
            "without noise. If that never saw them, set independent-init=true."
        ]
    if is_picked_without_noise(results):
        return [
            "The saved model has no ε, because its setting was picked by risks that read the rows "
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
    return (
        f"The saved model is differentially private, with ε = {epsilon:g} and δ = {delta:g}{runs}: "
        f"it would be nearly as likely had {unit} contributed nothing."
    )


def _rounded_up(value: float) -> float:
    """Keep three digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(value / unit - 1e-6) * unit
