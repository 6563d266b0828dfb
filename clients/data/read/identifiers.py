"""Finding a column that names something with several rows, such as a patient with many visits."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.dataset import Dataset, Labels
from clients.data.read.cells import Cells, as_numbers, as_words
from clients.protocol.errors import Note, warning
from clients.protocol.specs import Array, Repeats

_PERSON = (
    "patient|pat|pt|subject|subj|person|participant|respondent|individual|customer|user|member|"
    "student|child|animal|household|family|case|record"
)
_NAMES_A_PERSON = re.compile(
    rf"(.*[_.])?(({_PERSON})[_.]?(id|no|nr|nbr|num|number|code|key|name)|u?subjid|pid|mrn)"
    r"|patient|subject|person|participant|respondent|individual|id"
)
_NAMES_AN_ID = re.compile(r"(?!.*(a|o|ac|flu|lip|m|val|sol|w|k|b|gr|cov)id$).*(id|identifier)")
"""That leaves out words such as 'paid', 'steroid', 'acid' and 'humid'."""
_FEWEST_PEOPLE = 10
_FEWEST_VALUES = 30
_MOST_ROWS_EACH = 50
_FEWEST_REPEATS = 0.01
_LIKENESS = 0.5
_SAMPLED_ROWS = 20_000
_SAMPLED_COLUMNS = 50


def repeated_identifier(columns: dict[str, Cells], values: dict[str, Array], owners: Array) -> str:
    """Return the column that looks like one, by its name or else by its rows; or nothing.

    Args:
        values: The label's and the inputs' numbers [rows], by name.
        owners: [rows]. A number that recurs only at other clients may be their own count.
    """
    by_rows = []
    for name, cells in columns.items():
        if (codes := _codes(cells)) is None:
            continue
        known = codes >= 0
        rows, distinct = known.sum(), codes.max() + 1
        repeats = rows - len(pd.unique(codes[known] * (owners.max() + 1) + owners[known]))
        are_many = distinct >= max(_FEWEST_VALUES, rows / _MOST_ROWS_EACH)
        is_named = (_NAMES_A_PERSON.fullmatch(name) and distinct >= _FEWEST_PEOPLE) or (
            _NAMES_AN_ID.fullmatch(name) and are_many
        )
        if is_named and repeats >= _FEWEST_REPEATS * len(codes):
            return name
        others = [own for other, own in values.items() if other != name][:_SAMPLED_COLUMNS]
        if are_many and rows >= 1.5 * distinct and _are_alike_within(codes, others):
            by_rows.append((distinct, name))
    return max(by_rows, default=(0, ""))[1]


def with_groups(dataset: Dataset, cells: Cells, column: str) -> Dataset:
    """Give a table its groups. Clients may each have their own numbers, so they share no group."""
    codes, names = group_names(cells)
    owners = dataset.owners.codes if dataset.owners else np.zeros(len(codes), int)
    groups, pairs = pd.factorize(codes * (owners.max() + 1) + owners)
    name_of = pairs // (owners.max() + 1)
    shared = int((np.bincount(name_of) > 1).sum())
    text = (
        f"The rows belong to {len(pairs):,} values of {column!r}. Each one's rows stay together, "
        "and sizes such as n and train_rows count those groups."
    )
    notes = [Note(text, quotes_no_cell=True)]
    if shared:
        notes.append(
            warning(
                f"{shared:,} values of {column!r} occur at more than one client, and count as "
                "different groups. That is right if each client has its own numbers. Otherwise the "
                "risks may be too low: keep each group at one client."
            )
        )
    return replace(
        dataset,
        groups=Labels(groups, tuple(names[at] for at in name_of)),
        people=groups,
        notes=(*dataset.notes, *notes),
        repeats=Repeats(shared_groups=shared),
    )


def group_names(cells: Cells) -> tuple[Array, list[str]]:
    """Return each cell's position among a column's names, which ignore letter case; -1 if empty."""
    is_text = pa.types.is_string(cells.type)
    codes, names = as_words(pc.utf8_lower(cells) if is_text else cells)
    return codes.astype(np.int64), list(names)


def people(identifiers: Cells) -> Array:
    """Number the people that a column names. A row without a name is one by itself."""
    codes = pd.factorize(identifiers.to_pandas())[0]
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)


def _codes(cells: Cells) -> Array | None:
    """Return each cell's rank among the column's values (-1: missing); None for fractions."""
    numbers, is_text = as_numbers(cells.slice(0, 1000), ".")
    if (np.nan_to_num(numbers) % 1).any() and not is_text.any():
        return None
    if not is_text.any():
        numbers, is_text = as_numbers(cells, ".")
    column = pc.cast(cells, pa.string()).to_pandas() if is_text.any() else numbers
    codes: Array = pd.factorize(column, sort=True)[0]
    return codes


def _are_alike_within(codes: Array, others: Sequence[Array]) -> bool:
    """Whether, in most other columns, rows with one value differ far less than their neighbours.

    For a measurement such as an age, rows with the next value are as alike as those with the same.
    """
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    order = order[codes[order] >= 0][:_SAMPLED_ROWS]
    same, ratios = np.diff(codes[order]) == 0, []
    for column in others:
        steps = np.abs(np.diff(pd.Series(column[order]).rank().to_numpy()))
        within, between = (steps[pairs & ~np.isnan(steps)] for pairs in (same, ~same))
        if len(within) >= _FEWEST_VALUES and np.count_nonzero(between) >= _FEWEST_PEOPLE:
            ratios.append(within.mean() / between.mean())
    return len(ratios) > 1 and 2 * sum(ratio < _LIKENESS for ratio in ratios) > len(ratios)


def identifier_warning(name: str) -> Note:
    """Say what a repeated identifier does to a study."""
    return warning(
        f"column {name!r} looks like an identifier that several rows share, such as one patient's "
        "visits. Such rows land among both the training and the held-out rows, whether or not the "
        f"column is dropped. So the risks may be far too low for a new {name!r}, and no "
        "guarantee is given. "
        "Name the column with group-column, or if the rows are independent after all, set "
        "independent-rows=true.",
        quotes_no_cell=True,
    )
