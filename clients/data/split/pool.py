"""The rows that a node can deal: a data set after the choice of classes and the reserved slice."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clients.data.cell_rule import cell_sizes
from clients.data.dataset import Dataset, Labels
from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE, is_small
from clients.protocol.data import REGRESSION, Column, Schema
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import as_spelt
from clients.protocol.messages import ClientInfo
from clients.protocol.seeds import Purpose, stream

_FEW_CLASSES = 20


class Groups:
    """The groups among the rows marked in `kept`. `codes` [rows] has each row's group.

    A group's first row stands for it wherever rows are dealt, reserved, cut into shards or counted.
    Only what reads the rows turns that first row into all of the group's.
    """

    def __init__(self, codes: Array, kept: Array) -> None:
        rows = np.flatnonzero(kept)
        self._order = rows[np.argsort(codes[rows], kind="stable")]
        _, starts, sizes = np.unique(codes[self._order], return_index=True, return_counts=True)
        firsts = self._order[starts]
        self._starts, self._sizes = np.zeros((2, len(codes)), np.int64)
        self._starts[firsts], self._sizes[firsts] = starts, sizes
        self.is_first = self._sizes > 0

    def sizes(self, firsts: Array) -> Array:
        """Return how many rows each of these groups has."""
        return self._sizes[firsts % len(self._sizes)]

    def members(self, firsts: Array) -> Array:
        """Return these groups' rows, one group after another. A noisy copy stays one."""
        copy, own = np.divmod(firsts, len(self._sizes))
        sizes = self._sizes[own]
        places = np.repeat(self._starts[own] - (np.cumsum(sizes) - sizes), sizes)
        rows = self._order[places + np.arange(len(places))]
        return rows + np.repeat(copy * len(self._sizes), sizes)


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs [rows, ...] and labels [rows]. Equal keys mean equal inputs."""

    key: object
    x: Array
    y: Array
    groups: Groups | None = None

    def members(self, dealt: Array) -> Array:
        """Return all the rows that dealt ones stand for."""
        return self.groups.members(dealt) if self.groups else dealt

    @cached_property
    def in_use(self) -> Array:
        """Marks the rows of the classes that were chosen; the others have the label -1."""
        return (self.y >= 0) | (self.y.dtype.kind == "f")

    @cached_property
    def usable(self) -> int:
        """How many rows are in use."""
        return int(self.in_use.sum())


def reserved_count(rows: int) -> int:
    """The size of the slice reserved for scaling: a tenth, and within reason 10 to 1,000 rows."""
    return min(max(-(-rows // 10), min(10, rows // 4)), 1000, max(rows - 2, 0))


def class_groups(
    classes: str, known: tuple[str, ...], *, partial: bool, ignores_case: bool
) -> dict[str, str]:
    """Map each label that the key `classes` keeps to its class. A site may lack some labels."""
    if classes == "all":
        return {name: name for name in known}
    texts = re.split(r"\s+vs\.?\s+", classes.strip(), flags=re.IGNORECASE)
    sides = [[text] if text in known else [*map(str.strip, text.split(","))] for text in texts]
    groups = [[name] for name in sides[0]] if len(sides) == 1 else sides
    names = [name for group in groups for name in group]
    if len(groups) < 2 or len(set(names)) < len(names):
        raise InputError(
            f"classes={classes!r} must name at least two classes, and no label twice: for "
            "instance '1 vs 6', '0,1 vs 2,3' or 'all'."
        )
    labels = {name: as_spelt(name, known) if ignores_case else name for name in names}
    if not partial and (unknown := [name for name in names if labels[name] not in known]):
        raise InputError(
            f"classes={classes!r}: the data have no label {unknown[0]!r}. Choose among "
            f"{listing(known)}."
        )
    return {labels[name]: ",".join(group) for group in groups for name in group}


def _refuse_measurements(labels: Labels, *, table: bool) -> None:
    """Refuse many numeric classes that are fractions, or in a table have only a few rows each."""
    count = len(labels.names)
    if count <= _FEW_CLASSES or not all(re.fullmatch(r"-?\d[-+e\d.,]*", n) for n in labels.names):
        return
    whole = all(name.lstrip("-").isdigit() for name in labels.names)
    if not whole or (table and 4 * count > len(labels.codes)):
        raise InputError(
            f"The label has {count:,} different numbers in {len(labels.codes):,} rows, like a "
            "measurement. To predict it, set model=linear (or classes=none for effects, trees or "
            "a network). If they are classes, list them in the key classes."
        )


class Pool:
    """Which rows of a data set are in use, and whose they are. Indices are the data set's own.

    Args:
        partial: Whether it may lack some of the classes, as a site may.
        trains_on_slice: Whether the slice that is reserved for scaling is dealt too.
    """

    def __init__(
        self,
        dataset: Dataset,
        classes: str,
        *,
        partial: bool = False,
        trains_on_slice: bool = False,
    ) -> None:
        self.dataset, self.classes = dataset, classes
        kept = np.ones(len(dataset.x), bool)
        names: tuple[str, ...] = ()
        if isinstance(dataset.y, Labels):
            if classes == REGRESSION:
                raise InputError("These data have classes, not numbers to predict. Set model=svm.")
            is_table = bool(dataset.columns)
            if classes == "all":
                _refuse_measurements(dataset.y, table=is_table)
            groups = class_groups(classes, dataset.y.names, partial=partial, ignores_case=is_table)
            names = tuple(dict.fromkeys(groups.values()))
            lookup = [names.index(groups[n]) if n in groups else -1 for n in dataset.y.names]
            self.y: Array = np.array(lookup, np.int64)[dataset.y.codes]
            kept = self.y >= 0
        else:
            self.y = dataset.y
        self.schema = Schema(dataset.x.shape[1:], names)
        if dataset.columns:
            self.schema = self.schema.with_columns(dataset.vetted or dataset.columns)

        self.groups = Groups(dataset.groups.codes, kept) if dataset.groups else None
        kept = self.groups.is_first if self.groups else kept
        first_test = len(kept) - dataset.test_rows
        self.test = first_test + np.flatnonzero(kept[first_test:])
        self.clients: dict[str, Array] = {}
        self.reserved: dict[str, Array] = {}
        for name, rows in self._by_owner(np.flatnonzero(kept[:first_test])).items():
            count = reserved_count(len(rows)) if dataset.reserves else 0
            # The same slice under every seed and in every trial, so that they share one scaling.
            chosen = stream(0, Purpose.RESERVE, client=name).choice(len(rows), count, replace=False)
            self.reserved[name] = rows[chosen]
            self.clients[name] = rows if trains_on_slice else np.delete(rows, chosen)
        self.train = np.sort(np.concatenate([*self.clients.values(), self.test[:0]]))

    def _by_owner(self, rows: Array) -> dict[str, Array]:
        owners = self.dataset.owners
        if owners is None:
            return {"": rows}
        rows = rows[np.argsort(owners.codes[rows], kind="stable")]
        codes, starts = np.unique(owners.codes[rows], return_index=True)
        parts = np.split(rows, starts)[1:]
        return {owners.names[code]: part for code, part in zip(codes, parts, strict=True)}

    def rarest_class_rows(self) -> int:
        """Return how many rows of the rarest class can be dealt; 0 for a regression."""
        if not self.schema.classes:
            return 0
        return int(np.bincount(self.y[self.train], minlength=len(self.schema.classes)).min())

    def labels_by_client(self) -> dict[str, set[str]]:
        """Return the classes that each client has."""
        return {
            name: {self.schema.classes[y] for y in np.unique(self.y[self.all_rows(name)[0]])}
            for name in self.clients
        }

    def all_rows(self, client: str) -> tuple[Array, Array]:
        """Return a client's rows, its slice among them, and the share of its group that each is."""
        dealt = np.union1d(self.clients[client], self.reserved[client])
        if not self.groups:
            return dealt, np.ones(len(dealt))
        sizes = self.groups.sizes(dealt)
        return self.groups.members(dealt), np.repeat(1 / sizes, sizes)

    @cached_property
    def client_infos(self) -> tuple[ClientInfo, ...]:
        """The clients that the data name."""

        def commonest_share(name: str) -> float:
            if not self.schema.classes:
                return np.nan
            rows, shares = self.all_rows(name)
            people = cell_sizes(self.y[rows], self.dataset.people, rows)
            if is_small(people, FEWEST_PEOPLE).any():
                return np.nan
            return float(np.bincount(self.y[rows], shares).max() / shares.sum())

        named = sorted(name for name in self.clients if name)
        return tuple(ClientInfo(n, len(self.clients[n]), commonest_share(n)) for n in named)

    def rows(self, schema: Schema) -> Rows:
        """Return all rows in the terms that the whole federation agreed on."""
        y, own = self.y, self.schema.classes
        if schema.columns:
            own = tuple(as_spelt(name, schema.classes) for name in own)
        if set(own) - set(schema.classes):
            raise InputError(
                "A class is too rare here to be named, and no other site names it. Correct it, or "
                "name the classes with the key classes."
            )
        if schema.classes:
            y = np.array([*map(schema.classes.index, own), -1])[y]
        x = expand(self.dataset.x, self.dataset.columns, schema.columns)
        return Rows((self.dataset.fingerprint, self.classes, schema.columns), x, y, self.groups)


def expand(x: Array, own: tuple[Column, ...], agreed: tuple[Column, ...]) -> Array:
    """Give each agreed category an input of its own. Any other category sets none of them."""
    if own == agreed and not any(c.kind == "category" or c.marks_gaps for c in agreed):
        return x
    by_name = {column.name: (column, values) for column, values in zip(own, x.T, strict=True)}
    blocks = []
    for column in agreed:
        mine, values = by_name[column.name]
        block, missing = values[:, None], np.isnan(values)[:, None]
        if column.kind == "empty":
            block = np.full_like(block, np.nan)
        elif mine.kind != "empty" and (mine.kind, mine.unit) != (column.kind, column.unit):
            raise InputError(
                f"The few values of column {column.name!r} here are not of the kind or in the unit "
                "that the other sites have. Write them alike."
            )
        if column.kind == "category":
            position = {name: index for index, name in enumerate(mine.categories)}
            hits = block == [position.get(name, -1) for name in column.categories]
            block = np.where(missing, np.float32("nan"), hits)
        blocks += [block, missing] if column.marks_gaps else [block]
    return np.concatenate(blocks, axis=1, dtype=x.dtype)


def owned_by(dataset: Dataset, name: str) -> Dataset:
    """Return a site's data set, all of whose rows are one client's."""
    return replace(dataset, owners=Labels(np.zeros(len(dataset.x), np.int64), (name,)))
