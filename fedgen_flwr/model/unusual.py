"""Rows that lie far outside the data that a model was trained on."""

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.errors import listing
from fedgen_flwr.results.cards import ModelCard

DEVIATIONS = 8
"""A model stores each column's mean and deviation, and not its range, which would be two rows'."""


def unusual_inputs(card: ModelCard, x: Array) -> list[str]:
    """Name, for each row of a table's inputs `x`, its numbers that are far from their mean."""
    columns, scaling = card.schema.columns, card.task.scaling
    found = [""] * len(x)
    for column, at in zip(columns, card.schema.starts, strict=True):
        if column.kind != "number":
            continue
        is_far = np.abs(x[:, at] - scaling.mean[at]) > DEVIATIONS * scaling.deviation[at]
        if 0 <= scaling.mean[at] <= 1:  # a rare 1 among zeros is nothing unusual
            is_far &= ~np.isin(x[:, at], (0, 1))
        for row in np.flatnonzero(is_far):
            found[row] = f"{found[row]} {column.name}".lstrip()
    return found


def unusual_notes(inputs: list[str], numbers: Array) -> tuple[str, ...]:
    """Warn of those rows, given what `unusual_inputs` returned and each row's number."""
    rows = [f"row {n} ({names})" for n, names in zip(numbers, inputs, strict=True) if names]
    if not rows:
        return ()
    return (
        f"Warning: {len(rows):,} of {len(inputs):,} rows have a value more than {DEVIATIONS} "
        f"standard deviations from the mean of the rows that scaled the model: {listing(rows, 5)}. "
        "Check them for a typo, another unit or a total.",
    )
