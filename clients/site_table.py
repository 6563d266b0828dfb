"""The table that describes each client's rows, as a paper's first table does.

It is meant to be published, so the cell rule always applies. A small cell is left blank, and so is
its column's largest, from which it could be worked out.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from clients.data import cell_rule
from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE, Counts
from clients.protocol.data import DATE
from clients.protocol.messages import Described
from clients.workspace import Workspace


def describe(workspace: Workspace) -> tuple[Described, ...]:
    """Describe all rows of each of a node's clients."""
    assert workspace.pool
    return tuple(entry for name in workspace.pool.clients for entry in _client(workspace, name))


def _client(workspace: Workspace, client: str) -> Iterator[Described]:
    assert workspace.pool
    assert workspace.rows
    schema, (rows, shares) = workspace.setup.schema, workspace.pool.all_rows(client)
    rule = workspace.pool.dataset.people, rows, max(workspace.min_count, FEWEST_PEOPLE)
    entry, y = partial(Described, client), workspace.rows.y[rows]
    yield entry("rows", "count", len(rows))
    if workspace.pool.groups:
        yield entry("groups", "count", round(shares.sum()))
    if not schema.classes:
        yield entry("outcome", "mean", *_mean(y, *rule))
    for name, share in zip(schema.classes, _shares(y, *rule, len(schema.classes)), strict=False):
        yield entry(f"outcome = {name}", "share", share)

    start = 0
    for column in schema.columns:
        x = workspace.rows.x[rows, start : start + column.value_width]
        start, missing = start + column.width, np.isnan(x[:, 0])
        if column.kind == "category":
            count = len(column.categories)
            cells = np.where(missing, count, np.where(x.any(axis=1), x.argmax(axis=1), count + 1))
            *known, gaps, _ = _shares(cells, *rule, count + 2)
            for category, share in zip(column.categories, known, strict=True):
                yield entry(f"{column.name} = {category}", "share", share)
        else:
            name = f"{column.name}, in days since 1970" if column.unit == DATE else column.name
            yield entry(name, "mean", *_mean(x[:, 0], *rule))
            gaps = _shares(missing.astype(int), *rule, 2)[1]
        if column.marks_gaps:
            yield entry(f"{column.name} is missing", "share", gaps)


def _shares(cells: Array, people: Array | None, rows: Array, least: int, count: int) -> list[float]:
    if not count:
        return []
    sizes = cell_rule.cell_sizes(cells, people, rows)
    shares = np.bincount(cells, minlength=count) / len(cells)
    if len(small := np.flatnonzero((sizes > 0) & (sizes < least))):
        shares[[*small, sizes.argmax()]] = np.nan
        shares[shares == 0] = np.nan  # or the few would be known by the cells that they are not in
    return list(shares.tolist())


def _mean(values: Array, people: Array | None, rows: Array, least: int) -> tuple[float, float]:
    known = ~np.isnan(values)
    values = values[known].astype(np.float64)
    counts = cell_rule.count_values(
        values[:, None], None if people is None else people[rows[known]]
    )
    if not len(values) or Counts(*counts).single_out(least).any():
        return np.nan, np.nan
    return float(values.mean()), float(values.std(ddof=1))
