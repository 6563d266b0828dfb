"""What a site without masks does about a count that is neither 0 nor at least `min-count`.

It raises a count of errors, which keeps a certificate valid, and `traits.py` withholds the sums
that would give another small count away. Such a site is one client.
"""

import numpy as np

from clients.data.cell_rule import cell_sizes
from clients.protocol.arrays import Array
from clients.protocol.cells import is_small
from clients.protocol.errors import Note, warning
from clients.protocol.statistic import Sample


def has_small_class(rows: Sample, least: int) -> bool:
    """Whether some class has a few people among these rows."""
    return _has_small_cell(rows, rows.labels, least)


def has_few_hits_or_misses(rows: Sample, least: int) -> bool:
    """Whether the model is right, or wrong, for a few people of some class."""
    return _has_small_cell(rows, 2 * rows.labels + (rows.losses.get("risk", 0) > 0), least)


def _has_small_cell(rows: Sample, cells: Array, least: int) -> bool:
    if not rows.schema.classes:
        return False
    people = _people(rows.groups, len(cells))
    return bool(is_small(cell_sizes(cells, people, np.arange(len(cells))), least).any())


def raised(losses: Array, groups: Array | None, least: int) -> Array:
    """Make further people wrong, until neither those who are nor the others are a few."""
    if not is_a_count(losses):
        return losses
    people, is_wrong = _people(groups, len(losses)), losses > 0
    wrong = np.unique(people[is_wrong])
    if 0 < len(wrong) < least:
        is_wrong |= np.isin(people, np.setdiff1d(people, wrong)[: least - len(wrong)])
    if len(np.unique(people[~is_wrong])) < least:
        is_wrong[:] = True
    return is_wrong.astype(float)


def remark(site: str, least: int) -> Note:
    """Tell the server that something was raised or kept back, and not what."""
    return warning(
        f"site {site} sends its figures without masks, and some count there is below min-count="
        f"{least}. A count of errors is raised until neither the wrong nor the right rows are so "
        "few, so its errors may be too high, and its gap too low. Figures that would give a small "
        "count away are missing."
    )


def is_a_count(losses: Array) -> bool:
    """Whether every loss is 0 or 1."""
    return bool(np.isin(losses, (0, 1)).all())


def _people(groups: Array | None, rows: int) -> Array:
    return np.arange(rows) if groups is None else np.repeat(np.arange(len(groups)), groups)
