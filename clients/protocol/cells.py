"""The cell rule: which inputs would give a few people away, were their rows summed exactly.

A sum gives a small cell away row by row: a rare category through its row of the Hessian, and the
rows that have no category as the intercept less all the rest. The rule reads counts that clients
can add, so under secure sums it goes by their total. `clients/data/cell_rule.py` makes the counts.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.data import Column, Schema
from clients.protocol.errors import InputError, listing

FEWEST_PEOPLE = 5
"""Nothing in a results folder is about fewer, whatever `min-count` is."""

CUTS = (1, 0.5, 0.25)
"""The shares of a number's centre at which sites' values are compared. A small site whose values
are far lower hardly moves the centre, which then lies amid the other sites' values."""

_DECLARE_THEM = (
    " A category that is rare at each site, but not in all, can be named in a dictionary."
)


class Counts(NamedTuple):
    """How many people have each kind of value. Every array is [..., inputs].

    Attributes:
        unusual: Those with another value than most people at their client.
        first_non_zero: Those whose first row is not zero. Unlike `non_zero`, it can be added over
            categories without counting anyone twice.
    """

    known: Array
    missing: Array
    non_zero: Array
    unusual: Array
    first_non_zero: Array

    def single_out(self, least: int) -> Array:
        """Mark the inputs of numbers whose sums would be about fewer than `least` people."""
        has_only_gaps_to_vary = (self.unusual == 0) & is_small(self.missing, least)
        cells = np.array([self.known, self.non_zero, self.unusual])
        return is_small(cells, least).any(axis=0) | has_only_gaps_to_vary


UNUSUAL = Counts._fields.index("unusual")
"""This field goes by each site's own commonest value, so its exact total can tell one site's."""


class Spread(NamedTuple):
    """How many sites have each kind of input. The entries are those of `Counts` before the label.

    Attributes:
        varies: Those within which it has several values.
        non_zero: [3, entries]: those where hardly any, some, and nearly all values are not 0.
        above: [3, cuts, entries]: the same for a number's values that lie above each of `CUTS`.
    """

    varies: Array
    non_zero: Array
    above: Array

    @classmethod
    def from_rows(cls, rows: Array) -> "Spread":
        """Read the fields as they travel, one below the other."""
        return cls(rows[0], rows[1:4], rows[4:].reshape(len(CUTS), 3, -1).swapaxes(0, 1))

    @property
    def lies_apart(self) -> Array:
        """Mark the numbers whose values hardly overlap between sites, as in different units."""
        return _is_all_or_nothing(self.above).any(axis=0) & (self.varies > 0)

    @property
    def marks_sites(self) -> Array:
        """Mark the inputs that say little but the site, so that a total tells a site's events."""
        is_the_sites_own = (self.varies == 0) & (self.non_zero[-1] > 0)
        return is_the_sites_own | _is_all_or_nothing(self.non_zero) | self.lies_apart

    @property
    def is_of_one_site(self) -> Array:
        """Mark the inputs whose total is one site's own sum."""
        return self.varies == 1


def _is_all_or_nothing(sites: Array) -> Array:
    hardly_any, some, nearly_all = sites
    return (hardly_any > 0) & (some == 0) & (nearly_all > 0)


def is_small(people: Array, least: int) -> Array:
    """Mark the counts that are neither 0 nor at least `least`."""
    return np.asarray((people > 0) & (people < least))


def columns_of(schema: Schema) -> tuple[Column, ...]:
    """Return a table's columns. Of other rows, each value is a column of numbers."""
    return schema.columns or (Column(""),) * int(np.prod(schema.shape))


def inputs_to_leave_out(
    counts: Counts,
    schema: Schema,
    least: int,
    spread: Spread | None = None,
    *,
    within_sites: bool = False,
) -> list[int]:
    """Return the inputs that must not be summed, or refuse a label that must not be.

    After the inputs, `counts` has two entries for each column: the rows with a category that is
    no input, and those without a value. Last come the classes, or the number to predict. If inputs
    are compared `within_sites`, a category must not be rare within its sites either.
    The `spread` is given if no site's own sums may show.
    """
    columns, labels = columns_of(schema), len(schema.classes) or 1
    as_numbers, as_categories = counts.single_out(least), is_small(counts.non_zero, least)
    if (as_categories if schema.classes else as_numbers)[-labels:].any():
        raise InputError(
            f"Among the rows to be summed, a class or a value of the label has fewer than "
            f"min-count={least} people, and exact sums would give them away. Join rare classes "
            "with the key classes. Under secure sums, all sites' people count together."
        )
    is_local = np.zeros(len(as_numbers), bool)
    if spread:
        is_local[:-labels] = spread.marks_sites | spread.is_of_one_site
    if within_sites:
        as_categories = as_numbers
    as_numbers, as_categories = as_numbers | is_local, as_categories | is_local

    left_out: list[int] = []
    start, inputs = 0, sum(column.width for column in columns)
    for number, column in enumerate(columns):
        values, gap = range(start, start + column.value_width), start + column.value_width
        unlisted, missing = inputs + 2 * number, inputs + 2 * number + 1
        keeps_gap = column.marks_gaps and not as_categories[gap]
        keeps_gap &= not is_small(counts.known[start], least)
        if column.kind == "category":
            rest = [unlisted] if keeps_gap else [unlisted, missing]
            left_out += _categories_to_leave_out(
                counts, values, rest, as_categories, is_local, least
            )
        elif as_numbers[start]:
            left_out.append(start)
        if column.marks_gaps and not keeps_gap:
            left_out.append(gap)
        start += column.width
    return sorted(left_out)


def _categories_to_leave_out(
    counts: Counts,
    categories: range,
    rest: list[int],
    is_rare: Array,
    is_local: Array,
    least: int,
) -> list[int]:
    """Leave out the rare ones, and then the smallest until the rest of the column is no secret."""
    left_out = [at for at in categories if is_rare[at]]
    kept = [at for at in categories if counts.non_zero[at] and not is_rare[at]]
    for smallest in sorted(kept, key=lambda at: counts.non_zero[at]):
        cells = [*rest, *left_out]
        at_least = max(counts.first_non_zero[cells].sum(), counts.non_zero[cells].max())
        is_spread = counts.non_zero[cells][~is_local[cells]].any()
        if not at_least or (at_least >= least and is_spread):
            break
        left_out.append(smallest)
    return left_out


def refuse_leaving_out(counts: Counts, schema: Schema, least: int, *, within_sites: bool) -> None:
    """Refuse, by its name, a column that would not be summed whole. It may be a confounder."""
    left_out = inputs_to_leave_out(counts, schema, least, within_sites=within_sites)
    unlisted = counts.non_zero[schema.shape[0] :: 2]
    names = [
        column.name
        for column, start, others in zip(schema.columns, schema.starts, unlisted, strict=False)
        if others or any(start <= at < start + column.value_width for at in left_out)
    ]
    if not names:
        return
    remedy = "" if schema.columns[0].is_declared else _DECLARE_THEM
    raise InputError(
        f"These columns have a value that is too rare for min-count={least} among the rows to be "
        f"fitted, and sums would give those rows away: {listing(names, 100)}. Join a column's rare "
        f"values at every site, or if it is no confounder, leave it out with drop-columns.{remedy}"
    )


def refuse_singling_out(spread: Spread, schema: Schema) -> None:
    """Refuse the inputs whose sums within sites would be one site's own, by their names."""
    if names := list(compress(schema.input_names, spread.is_of_one_site)):
        raise InputError(
            "Among the rows without a gap, these inputs vary within one site only, so their totals "
            f"would be that site's own sums: {listing(names, 100)}. Have all sites write a "
            "category in the same way. Or leave out with drop-columns such a column, if it is no "
            "confounder, or one that the other sites hardly record."
        )
    if names := list(compress(schema.input_names, spread.lies_apart)):
        raise InputError(
            "The sites' values of these inputs hardly overlap, so a total could be one site's own "
            f"sum: {listing(names, 100)}. Have all sites use the same unit. Or if a column is no "
            "confounder within a site, leave it out with drop-columns."
        )
