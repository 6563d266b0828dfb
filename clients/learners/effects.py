"""`model=effects`: a regression to be read, and not to predict with.

This file turns a table's columns into the regression's terms. The algorithm `within-sites` fits it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clients.learners.affine import affine_outputs
from clients.learners.base import Learner
from clients.learners.family import DataFacts, Family, Keys
from clients.protocol.arrays import Array
from clients.protocol.data import Column
from clients.protocol.model import Layout, Task, Training

ROUNDS = 30
"""A finite estimate is reached in far fewer. The rest tell it from one that grows without end."""
_MOST_INPUTS = 500


class Term(NamedTuple):
    """An input of the regression: a column's number, or whether the column has a `category`.

    Categories that are too rare to be named share one term, whose `category` is empty.
    """

    column: Column
    category: str = ""


def terms_of(columns: tuple[Column, ...]) -> list[Term]:
    """Return the terms in their order. A reference category has none."""
    terms = []
    for column in columns:
        terms += [Term(column, name) for name in column.categories if name != column.reference]
        terms.append(Term(column))
    return terms


def fitted_rows(x: Array, y: Array, task: Task) -> Array:
    """Mark a client's complete rows; none if its own intercept explains their single class."""
    is_complete = np.asarray(~np.isnan(x).any(axis=1))
    has_one_class = task.classes and task.has_sites and len(set(y[is_complete])) < 2
    return np.zeros_like(is_complete) if has_one_class else is_complete


@dataclass(frozen=True)
class ReferenceCoding:
    """Gives [rows, terms] in double precision. Numbers are standardised, and a gap stays NaN."""

    task: Task

    def __call__(self, x: Array) -> Array:
        blocks, start, scaling = [], 0, self.task.scaling
        for column in self.task.columns:
            values = x[:, start : start + column.value_width].astype(np.float64)
            if column.categories:
                blocks.append(np.delete(values, column.categories.index(column.reference), axis=1))
                blocks.append(1 - values.sum(axis=1))
            else:
                blocks.append((values - scaling.mean[start]) / scaling.deviation[start])
            start += column.width
        return np.column_stack(blocks)


def _refusal(keys: Keys, data: DataFacts) -> str:
    if not data.squared_length:
        return "model=effects is for tables. Choose another model."
    if data.classes > 2:
        return (
            f"model=effects needs two classes or a number, and the label has {data.classes} "
            "classes. Choose two, as in classes='0 vs 1,2', or set classes=none for a number."
        )
    if data.shape[0] > _MOST_INPUTS:
        return (
            f"model=effects takes up to {_MOST_INPUTS} inputs, and the columns make "
            f"{data.shape[0]:,}. Leave some out with drop-columns."
        )
    if keys["R"] < ROUNDS:
        return f"model=effects needs {ROUNDS} rounds. Set R=auto."
    leaves_rows_out = keys["held-out"] or keys["n"] or keys["on-missing"] == "continue"
    if leaves_rows_out or (keys["weights"] == "uniform" and keys["partition"] != "iid"):
        return (
            "model=effects fits every complete row, and all count the same. Leave out held-out, n, "
            "weights and on-missing."
        )
    return ""


class Effects(Learner):
    """The flat model is a slope for each term, then the intercept of clients that are no sites."""

    family = Family(
        "a regression for effects",
        defaults={"R": ROUNDS, "init": "zeros"},
        refusal=_refusal,
        algorithm="within-sites",
        has_sgd=False,
        is_light=True,
        needs_columns=True,
        needs_secure_sums=True,
        reveals_rows=False,
        makes_predictions=False,
    )
    survives_fork = True
    honours = frozenset({"solver"})

    def __init__(self, task: Task, training: Training) -> None:
        self.encoder = ReferenceCoding(task)
        self.layout = Layout(len(terms_of(task.columns)), 1)

    def initial(self, rng: np.random.Generator) -> Array:
        return np.zeros(self.layout.size)

    def predict(self, models: Array, x: Array) -> Array:
        """Return the linear part alone, since a site's own intercept stays at the site."""
        return affine_outputs(models, x, self.layout)
