"""Reading columns as a dictionary declares them. No cell changes how another is read."""

import unicodedata
from dataclasses import replace

import numpy as np

from clients.data.dataset import Dataset, Labels
from clients.data.read import cells
from clients.data.read.table import Table
from clients.protocol.errors import InputError, as_typed, listing, warning
from clients.protocol.specs import Array, Column

_FEWEST_ROWS, _MOST_FAR_OUTSIDE = 20, 0.25


def read_declared(table: Table, column: Column, mark: str) -> tuple[Array, Column]:
    """Return a column's numbers, or its cells' places among its categories, in lower case.

    Any other text has the place after the last category.
    """
    if column.kind == "number":
        return np.asarray(table.numbers(column.name, mark)), column
    codes, words = cells.as_words(table.columns[column.name], as_written=True)
    places = np.append(_places(words, column.categories), np.nan)[codes]
    if others := int((places == len(column.categories)).sum()):
        text = (
            f"column {column.name!r} has a text that the dictionary does not list, in "
            f"{others:,} of its rows. Such a row has none of the column's categories."
        )
        table.notes.append(warning(text))
    return places, replace(column, categories=tuple(map(_folded, column.categories)))


def check_declared(table: Table, column: Column, values: Array) -> None:
    """Refuse categories that no row to be trained on has, and warn of a range that is far off."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_ROWS:
        return
    if column.usual:
        low, high = column.usual
        if np.mean(abs(values - (low + high) / 2) > 2 * (high - low)) > _MOST_FAR_OUTSIDE:
            text = (
                f"many values of column {column.name!r} lie far outside its usual range, which "
                "spoils SGD and private training. Check its range and its unit in the dictionary."
            )
            table.notes.append(warning(text, quotes_no_cell=True))
    elif (values == len(column.categories)).all():
        raise InputError(
            f"No row of column {column.name!r} has one of the dictionary's categories, "
            f"{listing(column.categories)}. List them as the table writes them."
        )


def with_declared_classes(dataset: Dataset, label: Column) -> Dataset:
    """Give the classes the dictionary's names and order. Any others follow, and are a fault."""
    assert isinstance(dataset.y, Labels)
    names, places = dataset.y.names, _places(dataset.y.names, label.categories)
    is_other = places == len(label.categories)
    others = [name for name, other in zip(names, is_other, strict=True) if other]
    places[is_other] += np.arange(len(others))
    fault = ""
    if others:
        fault = (
            f"Column {label.name!r} has the label {listing(others)}, which the dictionary does not "
            f"list. Add it, or leave such rows out with "
            f"{as_typed('classes', ','.join(label.categories))}."
        )
    y = Labels(places[dataset.y.codes], (*label.categories, *others))
    return replace(dataset, y=y, label_fault=fault)


def _places(words: list[str] | tuple[str, ...], categories: tuple[str, ...]) -> Array:
    """A word is its category as it is written, or else by its value, as 1.0 is 1."""
    places = {cells.word_for(_folded(name)): at for at, name in enumerate(categories)}
    places |= {_folded(name): at for at, name in enumerate(categories)}
    found = (
        places.get(word, places.get(cells.word_for(word), len(categories)))
        for word in map(_folded, words)
    )
    return np.fromiter(found, int)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
