"""Rows that repeat each other more often than chance explains."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
from scipy import special

from clients.data.dataset import Dataset
from clients.data.images import not_enlarged
from clients.data.read.column_warnings import is_identifier
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec
from clients.protocol.errors import listing, warning

_WIDE = 32
"""Beyond this many values in a row, it pays to see first whether any two rows are equal."""
_LEVEL = 0.001
_ALLOWANCE = 3
"""Columns depend on each other in ways that the estimate of chance misses, so it is multiplied."""


def find_copies(dataset: Dataset, spec: DataSpec, times: Array | None = None) -> Array:
    """Mark a data set's copied rows, also if each has a number of its own, but not a time."""
    if spec.independent_rows:
        return np.zeros(len(dataset.x), bool)
    more = (dataset.targets,) if times is None else (dataset.targets, times)
    copied = copied_rows(dataset.x, *more)
    own = [is_identifier(column, dataset.x[:, at]) for at, column in enumerate(dataset.columns)]
    if any(own) and not all(own):
        copied = copied | copied_rows(dataset.x[:, np.logical_not(own)], *more)
    return copied


def counted_once(dataset: Dataset, copied: Array, spec: DataSpec) -> Dataset:
    """Leave out the rows marked in `copied`, and say so."""
    if not copied.any():
        return dataset
    fate = (
        "Each is used once, so that none is both trained on and held out, and all figures are "
        "about distinct rows."
    )
    if spec.is_private:
        fate = (
            "Under epsilon they all stay, since leaving one out would depend on another. So "
            "epsilon covers each copy by itself, and the risks may be too low. Remove them from "
            "the file."
        )
    elif owners := dataset.owners:
        gone = sorted(set(owners.names) - set(owners[~copied].names))
        fate += f" That leaves no row of {listing(gone)}." if gone else ""
    note = warning(
        f"{copied.sum():,} of the {len(copied):,} rows are copies of earlier ones, which is more "
        f"than chance explains. {fate} If equal rows are separate cases after all, set "
        "independent-rows=true.",
        quotes_no_cell=True,
    )
    repeats = replace(dataset.repeats, copies=int(copied.sum()), are_kept=spec.is_private)
    dataset = replace(dataset, repeats=repeats).noting(note)
    return dataset.keeping(~copied) if spec.leaves_out_copies else dataset


def copied_rows(x: Array, *more: Array) -> Array:
    """Mark each row that repeats an earlier one; none, if chance explains how many there are.

    `x` is [rows, ...], and `more` are further columns [rows], such as the label.
    """
    x = not_enlarged(x)
    if x[0].size > _WIDE and len({hash(row.tobytes()) for row in x}) == len(x):
        return np.zeros(len(x), bool)  # far quicker than going through so many columns
    if x.ndim > 2:  # an image's lines stand for columns, since single pixels would take too long
        x = np.array([np.array([hash(line.tobytes()) for line in image]) for image in x])
    keys = reduce(np.add, _hashed_columns(x, more))
    repeated = pd.Series(keys).duplicated().to_numpy()
    if repeated.any() and _is_chance(keys, _hashed_columns(x, more)):
        return np.zeros(len(x), bool)
    return repeated


def _hashed_columns(x: Array, more: tuple[Array, ...]) -> Iterator[Array]:
    """Yield a hash of each cell, column by column. A row's key is the sum of its cells' hashes."""
    factors = np.random.default_rng(0)
    for column in (*x.T, *more):
        yield pd.util.hash_array(column) * (factors.integers(1 << 64, dtype=np.uint64) | 1)


def _is_chance(keys: Array, columns: Iterator[Array]) -> bool:
    """Compare the rows that have a twin with how many would, were all drawn independently.

    A row's expected number of twins is estimated in two ways, and the larger counts: as if the
    columns were independent, and from the rows that differ from it in just one column. The second
    follows columns that depend on each other, such as a list of symptoms.
    """
    rows, equal = len(keys), _how_often(keys)
    if_independent, from_neighbours = np.full(rows, rows - 1.0), np.zeros(rows)
    for column in columns:
        share = _how_often(column) / rows
        neighbours = _how_often(keys - column) - equal
        if_independent *= share
        from_neighbours += neighbours * share / np.maximum(1 - share, 1 / rows)
    expected = -np.expm1(-np.maximum(if_independent, from_neighbours)).sum()
    pairs = (equal > 1).sum() // 2
    return special.pdtrc(pairs - 1, _ALLOWANCE * expected / 2) >= _LEVEL


def _how_often(values: Array) -> Array:
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]
