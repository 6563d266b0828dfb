"""A decoded data set, whatever it was read from."""

from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain

import numpy as np

from clients.data.images import in_blocks, kept_rows, not_enlarged
from clients.protocol.arrays import Array
from clients.protocol.codec import digest_of
from clients.protocol.data import Column, Repeats, Scaling, sorted_labels
from clients.protocol.errors import Note


@dataclass(frozen=True)
class Labels:
    """A column of names: `codes` [rows] are positions in `names`."""

    codes: Array
    names: tuple[str, ...]

    @classmethod
    def of(cls, values: Array) -> "Labels":
        """Code any values by their text."""
        distinct, inverse = np.unique(values, return_inverse=True)
        texts = [str(value) for value in distinct]
        names = sorted_labels(set(texts))
        position = {name: index for index, name in enumerate(names)}
        return cls(np.array([position[text] for text in texts], np.int64)[inverse], names)

    def __getitem__(self, kept: Array) -> "Labels":
        """Return the rows marked in `kept`, with the names that they still have."""
        used, codes = np.unique(self.codes[kept], return_inverse=True)
        return Labels(codes, tuple(self.names[code] for code in used))


@dataclass(frozen=True)
class Dataset:
    """All rows of a source. The last `test_rows` of them are its test split.

    Attributes:
        x: [rows, ...]. Images are uint8. A table is float32, with NaN for a missing value and a
            category's position in its column's list. Large images are `ImagesOnDisk`, of which
            only some rows should be asked for at a time.
        y: Class names, or the numbers [rows] of a regression.
        owners: Each row's client, where the source says so.
        scaling: Fixed constants, or None where scaling comes from a reserved slice.
        notes: What was read, for the user.
        columns: A table's columns, as they were read.
        fingerprint: The result of `digest`, or at a site a random name for that result.
        repeats: The signs that the rows are not independent.
        vetted: The `columns` without rare categories, and with gaps marked; empty if unchanged.
        groups: Under `group-column`, each row's group. Groups of two clients may share a name.
        people: [rows]: whom the cell rule counts: the groups, or what looks like an identifier.
        identifier: The suspected identifier column. A site never sends this name.
        missing_codes: The usual codes that the key `missing` does not name yet.
        label_fault: Why the study is refused unless the key `classes` names the classes.
        is_all_declared: Whether a dictionary leaves nothing to be fitted on reserved rows.
        is_widened: Whether `x` is in float64 only because of `epsilon`, which its hash ignores.
    """

    x: Array
    y: Labels | Array
    owners: Labels | None = None
    columns: tuple[Column, ...] = ()
    scaling: Scaling | None = None
    test_rows: int = 0
    notes: tuple[Note, ...] = ()
    fingerprint: str = ""
    vetted: tuple[Column, ...] = ()
    repeats: Repeats = Repeats()
    groups: Labels | None = None
    people: Array | None = None
    identifier: str = ""
    missing_codes: tuple[str, ...] = ()
    label_fault: str = ""
    is_all_declared: bool = False
    is_widened: bool = False

    @property
    def reserves(self) -> bool:
        """Whether each client sets a slice of its rows aside, for scaling or for bins."""
        return not (self.scaling or self.is_all_declared)

    @property
    def targets(self) -> Array:
        """[rows]: the classes' codes, or the numbers to predict."""
        return self.y.codes if isinstance(self.y, Labels) else self.y

    @property
    def owner_codes(self) -> Array:
        """[rows]: each row's client, or 0 where the source names none."""
        return self.owners.codes if self.owners else np.zeros(len(self.x), int)

    def noting(self, *notes: Note) -> "Dataset":
        """Return the data set with further notes."""
        return replace(self, notes=self.notes + notes)

    def keeping(self, kept: Array) -> "Dataset":
        """Return the rows marked in `kept`."""
        return replace(
            self,
            x=kept_rows(self.x, kept),
            y=self.y[kept],
            owners=self.owners and self.owners[kept],
            groups=self.groups and self.groups[kept],
            people=None if self.people is None else self.people[kept],
            test_rows=int(kept[len(kept) - self.test_rows :].sum()),
        )

    def digest(self) -> str:
        """Hash the content, and not the form of the file that it came in."""
        columns = [(column.name, column.kind, column.categories) for column in self.columns]
        digest = sha256(digest_of(self.x.shape, columns, self.test_rows))
        if declared := [column for column in self.columns if column.is_declared]:
            digest.update(digest_of(declared, self.reserves))
        x = self.x.astype(np.float32) if self.is_widened else not_enlarged(self.x)
        for part in chain(in_blocks(x), (self.y, self.owners)):
            if isinstance(part, Labels):
                digest.update(digest_of(part.names) + part.codes.tobytes())
            elif part is not None:
                digest.update(np.ascontiguousarray(part).data)
        if self.groups:  # without their names, so that no model can be tested for one
            digest.update(self.groups.codes.tobytes())
        return digest.hexdigest()[:20]
