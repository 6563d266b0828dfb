"""The table that describes each client's rows, as a paper's first table does.

It is meant to be published, so the cell rule always applies. A small cell is left blank, and so is
its column's largest, from which it could be worked out.
"""

from collections.abc import Iterator

import numpy as np

from clients.data.cell_rule import cell_sizes, count_values
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE, Counts, is_small
from clients.protocol.data import DATE, Schema
from clients.protocol.statistic import Reveals, Sample, Statistic

MOST_DESCRIBED = 200
"""Tables with more inputs are not described."""


def headings(schema: Schema, *, has_groups: bool) -> Iterator[tuple[str, str]]:
    """Yield the variable and the kind of each of the table's entries."""
    yield "rows", "count"
    if has_groups:
        yield "groups", "count"
    if not schema.classes:
        yield "outcome", "mean"
    yield from ((f"outcome = {name}", "share") for name in schema.classes)
    dates = {column.name for column in schema.columns if column.unit == DATE}
    for at, name in enumerate(schema.input_names):
        kind = "mean" if at in schema.number_inputs else "share"
        yield (f"{name}, in days since 1970" if name in dates else name), kind


class SiteTable(Statistic):
    """For each client, [entries, 2]: a value and any deviation, in the order of `headings`."""

    reveals = Reveals.COLUMNS
    title = "each column's mean and spread, or its shares, over all rows"

    def of_client(self, rows: Sample) -> Arrays:
        schema, least = rows.schema, max(rows.host.min_count, FEWEST_PEOPLE)
        entries: list[tuple[float, float]] = [(len(rows.labels), np.nan)]
        if rows.groups is not None:
            entries.append((len(rows.groups), np.nan))
        if schema.classes:
            entries += _shares(rows.labels, len(schema.classes), rows.people, least)
        else:
            entries.append(_mean(rows.labels, rows.people, least))
        for column, start in zip(schema.columns, schema.starts, strict=True):
            x = rows.inputs[:, start : start + column.value_width]
            is_missing, count = np.isnan(x[:, 0]), len(column.categories)
            if column.kind == "category":
                cells = np.select([is_missing, x.any(axis=1)], [count, x.argmax(axis=1)], count + 1)
                *known, gaps, _ = _shares(cells, count + 2, rows.people, least)
                entries += known
            else:
                entries.append(_mean(x[:, 0], rows.people, least))
                gaps = _shares(is_missing.astype(int), 2, rows.people, least)[1]
            if column.marks_gaps:
                entries.append(gaps)
        return {"entries": np.array(entries)}


def decimals_for(deviation: float) -> int:
    """Return the decimals that show three digits of a deviation. Its mean has as many."""
    return int(np.clip(2 - np.floor(np.log10(deviation if deviation > 0 else 1)), 0, 12))


def hidden_cells(sizes: Array, least: int) -> Array:
    """Mark a column's small cells, and if it has any, its largest and its empty ones.

    Otherwise the few would be known by subtraction, or by the cells that they are not in.
    """
    is_hidden = is_small(sizes, least)
    if is_hidden.any():
        is_hidden |= sizes == 0
        is_hidden[sizes.argmax()] = True
    return is_hidden


def _shares(
    cells: Array, count: int, people: Array | None, least: int
) -> list[tuple[float, float]]:
    sizes = cell_sizes(cells, people, np.arange(len(cells)))
    shares = np.bincount(cells, minlength=count) / len(cells)
    shares[hidden_cells(np.pad(sizes, (0, count - len(sizes))), least)] = np.nan
    return [(share, np.nan) for share in shares]


def _mean(values: Array, people: Array | None, least: int) -> tuple[float, float]:
    is_known = ~np.isnan(values)
    values = values[is_known].astype(np.float64)
    counts = count_values(values[:, None], None if people is None else people[is_known])
    if not len(values) or Counts(*counts).single_out(least).any():
        return np.nan, np.nan
    return float(values.mean()), float(values.std(ddof=1))
