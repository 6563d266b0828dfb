"""What a site without masks does about a count that is neither 0 nor at least `min-count`.

It raises a count of errors, which keeps a certificate valid. In place of a figure that would give
a small count away, it sends NaN. Such a site is one client.
"""

from dataclasses import replace

import numpy as np

from clients.data.cell_rule import cell_sizes
from clients.protocol.arrays import Array
from clients.protocol.cells import is_small
from clients.protocol.errors import Note, warning
from clients.protocol.run import RowSet
from clients.sample import Scored


def protected(
    sets: dict[RowSet, Scored], classes: int, least: int
) -> tuple[dict[RowSet, Scored], bool]:
    """Return the sets with their small counts raised or marked, and whether there were any."""
    found, is_changed = {}, False
    for name, plain in sets.items():
        found[name] = own = _protected(plain, classes, least)
        are_same = all(map(np.array_equal, plain.losses.values(), own.losses.values()))
        is_changed |= own.has_small_cell or not are_same
    return found, is_changed


def _protected(scored: Scored, classes: int, least: int) -> Scored:
    if not len(scored.labels):
        return scored
    has_small_class = has_small_cell = False
    if classes:
        people, rows = _people(scored.groups, len(scored.labels)), np.arange(len(scored.labels))
        outcomes = 2 * scored.labels + (scored.losses["risk"] > 0)
        has_small_class = bool(is_small(cell_sizes(scored.labels, people, rows), least).any())
        has_small_cell = bool(is_small(cell_sizes(outcomes, people, rows), least).any())
    losses = {}
    for name, values in scored.losses.items():
        losses[name] = raised(values, scored.groups, least)
        if has_small_class and not _is_a_count(values):  # a rare class's rows make up most of it
            losses[name] = np.full(len(values), np.nan)
    return replace(
        scored, losses=losses, has_small_class=has_small_class, has_small_cell=has_small_cell
    )


def raised(losses: Array, groups: Array | None, least: int) -> Array:
    """Make further people wrong, until neither those who are nor the others are a few."""
    if not _is_a_count(losses):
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
        f"{least}. A smaller count of errors is raised to {least}, so its error may be too high. "
        "Figures that would give a small count away are missing."
    )


def _is_a_count(losses: Array) -> bool:
    return bool(np.isin(losses, (0, 1)).all())


def _people(groups: Array | None, rows: int) -> Array:
    return np.arange(rows) if groups is None else np.repeat(np.arange(len(groups)), groups)
