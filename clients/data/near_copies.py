"""A site's sums for finding near copies, which `clients/protocol/near_copies.py` explains.

`x` has raw inputs, and `whose` each row's person, or is None if every row is one.
"""

import numpy as np

from clients.data.cell_rule import count_cells, secret_generator
from clients.protocol.arrays import Array
from clients.protocol.cells import Counts, inputs_to_leave_out
from clients.protocol.data import Scaling, Schema
from clients.protocol.near_copies import near_copies_to_leave_out, residuals_of_suspects

_ROUNDING = 1e-4
"""What single precision can leave of a residual that is 0, in units of about a deviation."""


def usual_span(x: Array, whose: Array | None, scaling: Scaling, least: int) -> Array:
    """Return the projection on the span of the rows that do not stand out.

    If a sum of inputs is ±1 for k people and 0 for all others, each of them has a leverage of at
    least 1/k. So without such rows, that sum is 0 on the whole span.

    A span that rests on single rows would show them. So those of the rest that have a direction to
    themselves go too, and the span is empty unless many more people remain than it has dimensions.
    """
    rows = _in_steps(x, scaling)
    people = np.arange(len(x)) if whose is None else whose
    for most in (1 / (least - 1), 1):
        is_usual = _leverages(rows, people) < most * (1 - _ROUNDING)
        rows, people = rows[is_usual], people[is_usual]
    _, basis = _singular_vectors(rows)
    if len(np.unique(people)) < max(least, 2 * len(basis)):
        basis = basis[:0]
    return basis.T @ basis


def residual_products(x: Array, whose: Array | None, scaling: Scaling, residuals: Array) -> Array:
    """Return the sums of the residuals' products, in which each person with a residual counts 1.

    A residual other than 0 and ±1 becomes a random sign, since its size is a patient's value.
    """
    values = _in_steps(x, scaling) @ residuals
    steps = values.round()
    is_step = (abs(values - steps) < _ROUNDING) & (abs(steps) <= 1)
    signs = np.where(is_step, steps, secret_generator(x).choice([-1, 1], values.shape))
    signs *= np.sqrt(_shares(abs(signs), whose))
    return signs.T @ signs


def _in_steps(x: Array, scaling: Scaling) -> Array:
    """Return a 1 and the inputs, with gaps filled. Codes such as 1 and 2 stay one step apart."""
    mean, deviation = np.array(scaling.mean), np.array(scaling.deviation)
    unit = np.where((deviation > 0.01) & (deviation < 1), 1, deviation)
    values = (np.where(np.isnan(x), mean, x) - mean.round()) / unit
    return np.column_stack([np.ones(len(x)), values.reshape(len(x), np.prod(x.shape[1:]))])


def _leverages(rows: Array, people: Array) -> Array:
    """Return each row's leverage in a regression in which each person has a weight of 1."""
    weights = _shares(np.ones((len(rows), 1)), people)
    left, _ = _singular_vectors(np.sqrt(weights) * rows)
    return (left**2 / weights).sum(axis=1)


def _shares(marks: Array, whose: Array | None) -> Array:
    """Divide marks of 0 and 1 [rows, columns] by each person's number of them in their column."""
    if whose is None:
        return marks
    _, person = np.unique(whose, return_inverse=True)
    totals = np.zeros_like(marks)
    np.add.at(totals, person, marks)
    return marks / totals[person].clip(1)


def _singular_vectors(rows: Array) -> tuple[Array, Array]:
    """Return the left ones as columns and the right ones as rows, as far as the rank goes."""
    left, lengths, right = np.linalg.svd(rows, full_matrices=False)
    is_kept = lengths > _ROUNDING
    return left[:, is_kept], right[is_kept]


def left_out_alone(
    x: Array, y: Array, whose: Array | None, schema: Schema, scaling: Scaling, least: int
) -> list[int]:
    """Return the inputs that a site without masks leaves out, by all the server's steps."""
    counts = Counts(*count_cells(x, y, whose, schema))
    left_out = inputs_to_leave_out(counts, schema, least)
    residuals = residuals_of_suspects(usual_span(x, whose, scaling, least), left_out)
    return left_out + near_copies_to_leave_out(
        residual_products(x, whose, scaling, residuals), least
    )
