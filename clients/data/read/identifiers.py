"""Columns that name something with several rows, such as a patient with many visits.

Rows of one patient resemble each other in many columns, and rows of one ward or one diagnosis do
not. The more that a column's name suggests an identifier, the less its rows need to.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from clients.data.dataset import Dataset, Labels
from clients.data.read.cells import Cells, as_numbers, group_names, numbers_or_text
from clients.protocol.arrays import Array
from clients.protocol.data import Repeats
from clients.protocol.errors import Note, warning

_PERSON = (
    "patient|pat|pt|subject|subj|person|participant|respondent|individual|customer|user|member|"
    "student|child|animal|household|family|case|record"
)
_NAMES_A_PERSON = re.compile(
    rf"(.*[_.])?(({_PERSON})[_.]?(id|no|nr|nbr|num|number|code|key|name|#)|u?subjid|mrn)\.?"
)
_ORDINARY_WORD = "(a|o|ac|flu|lip|m|val|sol|w|k|b|gr|cov)id"
"""The endings of words such as 'paid', 'steroid', 'acid' and 'humid'."""
_MAY_NAME_AN_IDENTIFIER = re.compile(
    r"patient|subject|subj|person|participant|respondent|individual|"
    rf"(?!.*{_ORDINARY_WORD}$).*(id|identifier)"
)
_NAMES_A_GROUPING = re.compile(
    r"(^|[_.])("
    r"ward|site|hospital|clinic|cent(er|re)|department|dept|division|school|class|cluster|"
    r"community|town|region|area|zip|post(al)?|diagnos[ie]s|dx|icd|disease|drug|treatment|dose|"
    r"type|category|species|race|age|year|month|week|day|date|time|period|occasion|visit"
    r")s?_?(id|no|code|name)?[\dk]*($|[_.])"
)
"""New rows come from the same wards and have the same diagnoses, so these are no identifiers."""
_FEWEST_PEOPLE = 5
_FEWEST_UNNAMED = 10
_FEWEST_REPEATS = 0.01
_HARDLY, _HALF_AS_MUCH, _A_LITTLE_LESS = 0.05, 0.5, 0.8
"""How much a column varies among one value's rows, as a share of that between values."""
_LEAST_STEP = 0.15
_SAMPLED_ROWS = 100_000
_SAMPLED_PAIRS = 4000
_SAMPLED_COLUMNS = 50


def with_groups(dataset: Dataset, cells: Cells, column: str) -> Dataset:
    """Give a table its groups. Clients may each have their own numbers, so they share no group."""
    codes, names = group_names(cells)
    groups = pd.factorize(_pairs(codes, dataset.owner_codes))[0]
    name_of = codes[np.unique(groups, return_index=True)[1]]
    shared = int((np.bincount(name_of) > 1).sum())
    text = (
        f"The rows belong to {len(name_of):,} values of {column!r}. Each one's rows stay together, "
        "and sizes such as n and train_rows count those groups."
    )
    dataset = dataset.noting(Note(text, quotes_no_cell=True))
    if shared:
        text = (
            f"{shared:,} values of {column!r} occur at more than one client, and count as "
            "different groups. That is right if each client has its own numbers. Otherwise the "
            "risks may be too low: keep each group at one client."
        )
        dataset = dataset.noting(warning(text))
    labels = Labels(groups, tuple(names[at] for at in name_of))
    return replace(dataset, groups=labels, people=groups, repeats=Repeats(shared_groups=shared))


def people(identifiers: Cells, owners: Array) -> Array:
    """Number the people that a column names at each client. A row without a name is one person."""
    codes = pd.factorize(identifiers.to_pandas())[0]
    return _pairs(np.where(codes < 0, len(codes) + np.arange(len(codes)), codes), owners)


def names_a_person(name: str) -> bool:
    """Whether a column's name says that it tells people apart, as patient_id does."""
    return bool(_NAMES_A_PERSON.fullmatch(name))


def is_named_like_an_identifier(name: str) -> bool:
    """Whether a column's name suggests an identifier."""
    return names_a_person(name) or bool(_MAY_NAME_AN_IDENTIFIER.fullmatch(name))


def repeated_identifiers(
    columns: Mapping[str, Cells], values: Mapping[str, Array], owners: Array
) -> tuple[str, ...]:
    """Return the identifier column, nothing, or two rival columns whose groups cut across.

    Args:
        values: The label's and the inputs' numbers [rows], by name.
        owners: Each row's client. Clients may number their patients independently.
    """
    table = _Others(values)
    candidates = [_Candidate(name, cells, owners, table) for name, cells in columns.items()]
    found = [candidate for candidate in candidates if candidate.is_identifier()]
    if not found:
        return ()
    # A patient's height passes the tests too, and has fewer values than there are patients.
    best = max(found, key=lambda candidate: (candidate.names_a_person, candidate.distinct))
    for other in found:
        if not (best.lies_within(other) or other.lies_within(best)):
            return best.name, other.name

    # Prefer a coarser identifier, such as the household, if one repeats among these groups.
    firsts = np.unique(best.groups, return_index=True)[1]
    coarser = {
        other.name: columns[other.name].take(firsts)
        for other in candidates
        if 0 < other.distinct < best.distinct and best.lies_within(other)
    }
    of_groups = {name: own[firsts] for name, own in values.items() if name != best.name}
    return repeated_identifiers(coarser, of_groups, owners[firsts]) or (best.name,)


class _Others:
    """The columns in which rows are compared. Most tables never need their ranks."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        self._values, self.names = values, list(values)[:_SAMPLED_COLUMNS]

    @cached_property
    def ranks(self) -> Array:
        """[rows, columns], with NaN where a value is missing."""
        sample = pd.DataFrame({name: self._values[name][:_SAMPLED_ROWS] for name in self.names})
        return np.asarray(sample.rank(), np.float32)

    @cached_property
    def distinct(self) -> Array:
        """How many values each column has."""
        return pd.DataFrame(self.ranks).nunique()


class _Candidate:
    """A column, and the evidence that it is an identifier."""

    def __init__(self, name: str, cells: Cells, owners: Array, others: _Others) -> None:
        self.name, self._owners, self._others = name, owners, others
        self._codes = _codes(cells)
        self._known = self._codes >= 0
        self.distinct = self._codes.max() + 1
        self.names_a_person = names_a_person(name)

    @cached_property
    def groups(self) -> Array:
        """[rows]: a number for each value at each client."""
        return _pairs(self._codes, self._owners)

    def lies_within(self, other: "_Candidate") -> bool:
        """Whether each group has one value of the other column, but for slips in 5%."""
        known = self._known & other._known
        groups = self.groups[known]
        return _count(_pairs(groups, other._codes[known])) <= 1.05 * _count(groups)

    def is_identifier(self) -> bool:
        """A suggestive name needs less evidence from the rows."""
        rows = self._known.sum()
        if self.distinct < _FEWEST_PEOPLE or 2 * rows < len(self._codes):
            return False
        repeats = rows - _count(self.groups[self._known])
        if repeats < _FEWEST_REPEATS * rows:
            return False
        if self.names_a_person or _NAMES_A_GROUPING.search(self.name):
            return self.names_a_person
        if _MAY_NAME_AN_IDENTIFIER.fullmatch(self.name):
            has_few_rows_each = self.distinct >= max(_FEWEST_UNNAMED, rows / 10)
            return has_few_rows_each or bool((self._variation < _A_LITTLE_LESS).any())
        repeats_often, has_few_gaps = repeats >= rows / 6, self._known.mean() > 0.95
        is_plausible = self.distinct >= _FEWEST_UNNAMED and repeats_often and has_few_gaps
        return is_plausible and self._behaves_like_an_identifier()

    def _behaves_like_an_identifier(self) -> bool:
        """Whether other columns vary less among one value's rows, as one patient's values do."""
        fixed = (self._variation < _HARDLY).sum()
        steadier = (self._variation < _A_LITTLE_LESS).sum()
        half_the_columns = max(len(self._variation), 2) / 2
        most_are_much_steadier = (self._variation < _HALF_AS_MUCH).sum() > half_the_columns
        changes = np.count_nonzero(np.diff(self._codes))
        is_sorted = changes < 1.5 * _count(self.groups)  # a value's rows mostly adjoin
        if (is_sorted or steadier) and self._has_one_row_for_each_occasion():
            return bool(is_sorted or fixed > 1 or most_are_much_steadier)
        if most_are_much_steadier:
            return fixed > 0
        return steadier > half_the_columns and fixed >= (1 if is_sorted else 2)

    @cached_property
    def _variation(self) -> Array:
        """For each other column: how much rows of one value differ, over rows of adjacent values.

        For a measurement such as a weight, rows with the next value are as alike as those with the
        same. A column that barely moves from one value to the next says nothing, and is left out.
        """
        rng, codes = np.random.default_rng(0), self._codes[:_SAMPLED_ROWS]
        order = rng.permutation(np.flatnonzero(codes >= 0))
        order = order[np.argsort(codes[order], kind="stable")]
        _, starts, value_of, sizes = np.unique(
            codes[order], return_index=True, return_inverse=True, return_counts=True
        )
        pairs = rng.permutation(np.flatnonzero(np.diff(value_of) == 0))[:_SAMPLED_PAIRS]
        adjacent = value_of[pairs] + np.where(value_of[pairs] + 1 < len(sizes), 1, -1)
        strangers = starts[adjacent] + rng.integers(sizes[adjacent])

        ranks = self._others.ranks
        within = abs(ranks[order[pairs]] - ranks[order[pairs + 1]])
        between = abs(ranks[order[pairs]] - ranks[order[strangers]])
        is_unknown = np.isnan(within + between)
        within[is_unknown] = between[is_unknown] = 0
        compared = (~is_unknown).sum(axis=0)
        of_strangers = compared * len(ranks) / 3  # two random ranks are a third of the rows apart
        is_informative = (compared >= 20) & (between.sum(axis=0) > _LEAST_STEP * of_strangers)
        is_informative &= np.array(self._others.names) != self.name
        return within.sum(axis=0)[is_informative] / between.sum(axis=0)[is_informative]

    def _has_one_row_for_each_occasion(self) -> bool:
        """Whether a column of few values, such as the visit's number, tells its rows apart."""
        groups = self.groups[:_SAMPLED_ROWS]
        rows_each = len(groups) / _count(groups)
        for occasions in self._others.ranks.T[self._others.distinct <= 3 * rows_each]:
            if _count(_pairs(groups, pd.factorize(occasions)[0] + 1)) >= 0.99 * len(groups):
                return True
        return False


def _pairs(first: Array, second: Array) -> Array:
    """Return one code for each pair of codes. The second column has none below 0."""
    return first * (int(second.max(initial=0)) + 1) + second


def _count(codes: Array) -> int:
    return len(pd.unique(codes))


def _codes(cells: Cells) -> Array:
    """Return each cell's rank among the column's values; -1 if it is missing, or for fractions."""
    cells = numbers_or_text(cells)
    numbers, is_word = as_numbers(cells[:1000], ".")
    if not is_word.any():
        if (numbers % 1 > 0).any():
            return np.full(len(cells), -1, np.int8)
        numbers, is_word = as_numbers(cells, ".")
    return pd.factorize(cells.to_pandas() if is_word.any() else numbers, sort=True)[0]
