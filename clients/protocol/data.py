"""Plain descriptions of data: where they are, and what a row looks like. None holds a row."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, TypeAlias

from clients.protocol.labels import fold

Quirk: TypeAlias = Literal[
    "single precision", "8-bit images", "keeps copies", "keeps row names", "merges 1 and 1.0"
]
SYNTHETIC = "synthetic-regression"
NAMED_DATASETS = ("digits", "mnist", "cifar10", "femnist", SYNTHETIC)
DATE = "date"
"""The unit of a column of dates, whose numbers are days since 1970."""
REGRESSION = "none"
"""The value of the key `classes` under which the label is a number to predict."""
AT_SITES = "sites"
"""The key `dataset` where real sites bring their own."""
MADE_CLIENTS = "fedgen_client"
"""The client column of a `FederatedDataset` whose partitioner made up the clients."""
UNLISTED = "(unlisted)"
"""Stands for the name of a column that a site's policy keeps back."""
_USUAL_REFERENCES = (
    "no", "none", "false", "0", "n", "never", "absent", "negative", "normal", "placebo", "control",
)  # fmt: skip
DecimalMark: TypeAlias = Literal["auto", "point", "comma"]


@dataclass(frozen=True)
class Column:
    """A table's input column. An `empty` one has no values, and so fits either other kind.

    If it `marks_gaps`, one more input follows its own, which is 1 where the value is missing.
    `date_form` is how its dates were written, by which a few new ones can be read.
    One that `is_declared` comes from a dictionary, which also gives a number's `usual` range.
    """

    name: str
    kind: Literal["number", "category", "empty"] = "number"
    categories: tuple[str, ...] = ()
    unit: str = ""
    marks_gaps: bool = False
    date_form: str = field(default="", compare=False)
    is_declared: bool = False
    usual: tuple[float, ...] = ()

    @property
    def value_width(self) -> int:
        """The number of inputs that hold its value: one for each category."""
        return len(self.categories) if self.kind == "category" else 1

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        return self.value_width + self.marks_gaps

    @property
    def reference(self) -> str:
        """The category that others are compared with: the first, unless another means 'none'."""
        if self.is_declared:
            return self.categories[0]
        usual = (name for name in _USUAL_REFERENCES if name in self.categories)
        return next(usual, self.categories[0])


@dataclass(frozen=True)
class DataSpec:
    """Where the data are and how to read them. A site replaces the location by its own."""

    dataset: str = "digits"
    data_dir: str = ""
    classes: str = "all"
    label_column: str = ""
    client_column: str = ""
    drop_columns: str = ""
    categorical_columns: str = ""
    missing: str = ""
    decimal: DecimalMark = "auto"
    header: bool | Literal["auto"] = "auto"
    time_column: str = ""
    subset: str = ""
    independent_rows: bool = False
    min_count: int = 0
    group_column: str = ""
    dictionary: tuple[Column, ...] = ()
    """A dictionary has every input, and `missing` then has the dictionary's codes."""
    reserves: bool = True
    """False if a dictionary leaves nothing to be fitted on reserved rows."""
    has_label: bool = True
    """False for the draft of a dictionary, which reads every column alike."""
    trains_on_slice: bool = False
    """Whether the rows that are reserved for scaling train too, as under `held-out=0`."""
    inputs: Literal["standardised", "raw", "integers"] = "standardised"
    image_size: tuple[int, ...] = ()
    """`inputs` and `image_size` are what the model's `Family` asks for."""
    is_private: bool = False
    """Whether some run has `epsilon`. No row is then changed or left out because of another."""
    site: str = ""
    """Set by a site that has a policy. All rows are then one client's."""
    seeks_identifier: bool = False
    """Set by a site whose owner has not stated `independent-rows`, whatever a study states."""
    only_columns: tuple[str, ...] | None = None
    """Set by a site whose policy lists the columns that may be read."""
    quirks: tuple[Quirk, ...] = ()
    """How the rows of a saved model were read, where a new study reads them otherwise."""

    @property
    def declared_label(self) -> Column | None:
        """The dictionary's entry for the label."""
        return next((c for c in self.dictionary if c.name == fold(self.label_column)), None)

    @property
    def names_classes(self) -> bool:
        """Whether the classes and their order are the user's, and do not follow from the rows."""
        return self.classes != "all" or bool(self.dictionary)

    @property
    def leaves_out_copies(self) -> bool:
        """Whether a row that was copied is used once."""
        return not self.is_private and "keeps copies" not in self.quirks


@dataclass(frozen=True)
class Repeats:
    """The signs that a data set's rows are not independent of each other.

    Attributes:
        copies: How many rows repeat an earlier one, if that is more than chance explains.
        identifier: A column whose values seem to name something that has several rows.
        rival: A second such column, whose groups cut across those of the first.
        are_kept: Whether private training has kept the copies.
        shared_groups: How many values of `group-column` occur at more than one client.
    """

    copies: int = 0
    identifier: str = ""
    shared_groups: int = 0
    are_kept: bool = False
    rival: str = ""


@dataclass(frozen=True)
class Schema:
    """What a row looks like. Images are [height, width, channels]; no classes is regression."""

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    columns: tuple[Column, ...] = ()

    @property
    def starts(self) -> list[int]:
        """Where each column's inputs start."""
        return list(accumulate((column.width for column in self.columns), initial=0))[:-1]

    @property
    def number_inputs(self) -> list[int]:
        """The positions of the inputs that hold a number, and neither a category nor a gap."""
        pairs = zip(self.starts, self.columns, strict=True)
        return [start for start, column in pairs if column.kind != "category"]

    @property
    def category_inputs(self) -> tuple[tuple[int, int], ...]:
        """Where the categories of each column that has some start and stop."""
        pairs = zip(self.starts, self.columns, strict=True)
        return tuple((start, start + c.value_width) for start, c in pairs if c.categories)

    @property
    def input_names(self) -> list[str]:
        """What each of a table's inputs is called."""
        names = []
        for column in self.columns:
            names += [f"{column.name} = {name}" for name in column.categories] or [column.name]
            if column.marks_gaps:
                names.append(f"{column.name} is missing")
        return names

    def with_columns(self, columns: Iterable[Column]) -> "Schema":
        """Return the schema of a table with these columns."""
        columns = tuple(columns)
        return Schema((sum(column.width for column in columns),), self.classes, columns)


@dataclass(frozen=True)
class Scaling:
    """Means and deviations along a row's last axis. A missing value becomes the mean."""

    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)


def sorted_labels(labels: set[str]) -> tuple[str, ...]:
    """Order class names by value if all are numbers, and otherwise as text."""
    try:
        return tuple(sorted(labels, key=lambda label: (float(label), label)))
    except ValueError:
        return tuple(sorted(labels))


def split_names(value: str) -> tuple[str, ...]:
    """Split the value of a key that lists names."""
    return tuple(name.strip() for name in value.split(",") if name.strip())
