"""Reading columns as a dictionary declares them. No cell changes how another is read."""

import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from clients.data.dataset import Dataset, Labels
from clients.data.read.cells import as_words, word_for
from clients.data.read.table import Table
from clients.protocol.arrays import Array
from clients.protocol.data import Column
from clients.protocol.errors import InputError, as_typed, listing, warning

_FEWEST_ROWS, _MOST_FAR_OUTSIDE, _MOST_ON_ONE_SIDE = 20, 0.25, 0.9


def read_declared(table: Table, column: Column) -> tuple[Array, Column]:
    """Return a column's numbers, or its cells' places among its categories.

    Any other text has the place after the last category. The returned categories are in lower case.
    """
    if column.kind == "number":
        return np.asarray(table.numbers(column.name)), column
    codes, words = as_words(table.columns[column.name], as_written=True)
    places = np.append(_places(words, column.categories), np.nan)[codes]
    if others := (places == len(column.categories)).sum():
        text = (
            f"column {column.name!r} has a text that the dictionary does not list, in "
            f"{others:,} of its rows. Such a row has none of the column's categories."
        )
        table.notes.append(warning(text))
    return places, replace(column, categories=tuple(map(_folded, column.categories)))


def check_declared(table: Table, column: Column, values: Array) -> None:
    """Refuse categories that no row to be trained on has, and warn of a range that is far off.

    Private training refuses that range too: a site with another unit would have one end of the
    scores to itself, and the histogram would count its events.
    """
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_ROWS:
        return
    if column.categories:
        if (values == len(column.categories)).all():
            raise InputError(
                f"No row of column {column.name!r} has one of the dictionary's categories, "
                f"{listing(column.categories)}. List them as the table writes them."
            )
        return
    low, high = column.usual
    far_outside = np.mean(abs(values - (low + high) / 2) > 2 * (high - low))
    on_one_side = max(np.mean(values < low), np.mean(values > high))
    if far_outside > _MOST_FAR_OUTSIDE or on_one_side > _MOST_ON_ONE_SIDE:
        text = (
            f"{column.name!r} has many values far outside its usual range, which spoils SGD and "
            "private training. Check its range and its unit in the dictionary."
        )
        if table.spec.is_private:
            raise InputError(f"Column {text}")
        table.notes.append(warning(f"column {text}", quotes_no_cell=True))


def with_declared_classes(dataset: Dataset, label: Column) -> Dataset:
    """Give the classes the dictionary's names and order. Any others follow, and are a fault."""
    assert isinstance(dataset.y, Labels)
    places = _places(dataset.y.names, label.categories)
    is_other = places == len(label.categories)
    others = tuple(compress(dataset.y.names, is_other))
    places[is_other] += np.arange(len(others))
    fault = (
        f"Column {label.name!r} has the label {listing(others)}, which the dictionary does not "
        f"list. Add it, or leave such rows out with "
        f"{as_typed('classes', ','.join(label.categories))}."
    )
    y = Labels(places[dataset.y.codes], label.categories + others)
    return replace(dataset, y=y, label_fault=fault if others else "")


def _places(words: Iterable[str], categories: tuple[str, ...]) -> Array:
    """A word is its category as it is written, or else by its value, as 1.0 is 1."""
    places = {word_for(_folded(name)): at for at, name in enumerate(categories)}
    places |= {_folded(name): at for at, name in enumerate(categories)}
    found = (
        places.get(word, places.get(word_for(word), len(categories)))
        for word in map(_folded, words)
    )
    return np.fromiter(found, int)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
