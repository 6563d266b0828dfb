"""Plain descriptions of data, models and runs. None of them holds a row."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clients.protocol.labels import fold
from clients.protocol.targets import CLASSES, NUMBER, Target

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Options: TypeAlias = tuple[tuple[str, bool | int | float | str], ...]
"""Values for plug-ins' own keys, by the names of their fields."""
RowGradients: TypeAlias = list[tuple[Array, Array]]
"""For each piece of the trained parameters in turn, two factors [rows, a] and [rows, b]. A row's
gradient by that piece is their outer product."""
PartKind: TypeAlias = Literal["weights", "intercept", "buffers", "counters"]
Quirk: TypeAlias = Literal[
    "single precision", "8-bit images", "keeps copies", "keeps row names", "merges 1 and 1.0"
]
PARTS: tuple[PartKind, ...] = ("weights", "intercept", "buffers", "counters")

SYNTHETIC = "synthetic-regression"
NAMED_DATASETS = ("digits", "mnist", "cifar10", "femnist", SYNTHETIC)
DATE = "date"
"""The unit of a column of dates, whose numbers are days since 1970."""
REGRESSION = "none"
"""The value of the key `classes` under which the label is a number to predict."""

AT_SITES = "sites"
"""The key `dataset` where real sites bring their own."""

NODES_LEARNER = "nodes:learner"
"""The key `model` where the nodes of another app bring their own."""

MADE_CLIENTS = "fedgen_client"
"""The client column of a `FederatedDataset` whose partitioner made up the clients."""

UNLISTED = "(unlisted)"
"""Stands for the name of a column that a site's policy keeps back."""
_USUAL_REFERENCES = (
    "no", "none", "false", "0", "n", "never", "absent", "negative", "normal", "placebo", "control",
)  # fmt: skip
SHARED_GRAM_ROWS = 512
"""Up to this n, one Gram matrix of a client's rows is kept, and serves the shards of every R."""


class RowSet(StrEnum):
    """The sets of a client's rows that a model can be scored on.

    `clients/data/split/row_sets.py` makes them. An unseen client has only held-out rows, whose
    totals go under `UNSEEN`.
    """

    TRAINED = "trained on so far"
    HELD_OUT = "held out"
    VALIDATION = "validation"
    NEXT = "the next shard"
    LATEST = "held out, at the clients that train next"
    UNSEEN = "held out, at unseen clients"


BY_CLIENT = (RowSet.TRAINED, RowSet.HELD_OUT)
"""Every run is scored on these, for each client. Of the other sets, only totals leave a node."""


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
    decimal: str = "auto"
    header: bool | Literal["auto"] = "auto"
    time_column: str = ""
    subset: str = ""
    independent_rows: bool = False
    min_count: int = 0
    group_column: str = ""
    dictionary: tuple[Column, ...] = ()
    """If there is one, it has every input. `missing` then has its codes."""
    reserves: bool = True
    """False if a dictionary leaves nothing to be fitted on reserved rows."""
    has_label: bool = True
    """False for the draft of a dictionary, which reads every column alike."""
    trains_on_slice: bool = False
    """Whether the rows that are reserved for scaling train too, as under `held-out=0`."""
    inputs: Literal["standardised", "raw", "integers"] = "standardised"
    image_size: tuple[int, ...] = ()
    """These two are what the model's `Family` asks for."""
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


@dataclass(frozen=True)
class Task:
    """What a learner must know of the data: a row's shape, and the classes (0: regression).

    Labels reach a learner as they are. For a table's regression, `label_scaling` has their mean
    and deviation. `class_weights`, if any, say how often each class's rows come up in an epoch.
    `edges` has each input's bin edges, in its own unit, if the model's family `needs_bins`.
    `categories` then has where the inputs of each column of categories start and stop.
    With `integers`, a module gets its inputs as whole numbers.
    If the family `needs_columns`, `columns` has the table's, and `has_sites` says whether the
    clients are real ones that the data name.
    The inputs that are `left_out` by the cell rule are 0 in the rows that an exact solver sums.
    """

    shape: tuple[int, ...]
    classes: int
    scaling: Scaling = Scaling()
    label_scaling: Scaling = Scaling()
    class_weights: tuple[float, ...] = ()
    edges: tuple[tuple[float, ...], ...] = ()
    integers: bool = False
    categories: tuple[tuple[int, int], ...] = ()
    columns: tuple[Column, ...] = ()
    has_sites: bool = False
    left_out: tuple[int, ...] = ()

    @property
    def inputs(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape)

    @property
    def target(self) -> Target:
        """Whether classes or a number are predicted."""
        return CLASSES if self.classes else NUMBER


@dataclass(frozen=True)
class TensorInfo:
    """One of a network's tensors. A tied one has several names.

    Attributes:
        kind: The class of its layer, such as 'BatchNorm2d'.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    kind: str = ""

    @property
    def layer(self) -> str:
        """The name of its layer in the module."""
        return self.names[0].rpartition(".")[0]

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """How many entries of each kind a flat model has. They lie in this order.

    Weights and the intercept are trained. Buffers, such as normalisation statistics, are only
    ever averaged, and counters stay whole numbers. `frozen` says how many of the buffers never
    change, so that a federation would not send them. `vectors` says how many weight vectors
    the weights are, each of which `radius` limits by itself.

    A network's `tensors` lie in a flat model one after another. Frozen ones that its factory always
    makes alike are in none, and `omitted` is a hash of those.
    """

    weights: int
    intercept: int = 0
    buffers: int = 0
    counters: int = 0
    frozen: int = field(default=0, compare=False)
    vectors: int = field(default=1, compare=False)
    tensors: tuple[TensorInfo, ...] = field(default=(), compare=False, repr=False)
    omitted: str = ""

    def where(self, test: Callable[[TensorInfo], bool]) -> Array:
        """Mark the entries of those of a network's tensors that pass a test, [size]."""
        marks = np.array([test(tensor) for tensor in self.tensors], bool)
        return (
            np.repeat(marks, [t.size for t in self.tensors])
            if self.tensors
            else np.zeros(self.size, bool)
        )

    def named(self, flat: Array) -> Arrays:
        """Return a flat model, or its trained part, as tensors by their names in the module."""
        pieces = np.split(flat, np.cumsum([tensor.size for tensor in self.tensors]))
        pairs = zip(self.tensors, pieces, strict=False)
        return {name: p.reshape(t.shape) for t, p in pairs if len(p) for name in t.names}

    @property
    def size(self) -> int:
        """The length of a flat model."""
        return self.weights + self.intercept + self.buffers + self.counters

    @property
    def trained(self) -> slice:
        """Where the weights and the intercept lie."""
        return slice(0, self.weights + self.intercept)

    def part(self, kind: PartKind) -> slice:
        """Where the entries of one kind lie."""
        sizes = (self.weights, self.intercept, self.buffers, self.counters)
        index = PARTS.index(kind)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


@dataclass(frozen=True)
class Training:
    """The configuration keys that a learner acts on, with every 'auto' resolved."""

    model: str = "svm"
    seed: int = 0
    init: str = "zeros"
    epochs: int = 1
    steps: int = 0
    batch_size: int = 1
    lr: float = 0.01
    weight_decay: float = 0.0
    momentum: float = 0.0
    proximal: float = 0.0
    features: int = 0
    gamma: float = 1.0
    intercept: bool = False
    radius: float = 0.0
    margin: float = 0.2
    solver: str = "sgd"
    augment: bool = False
    local: str = ""
    device: str = "auto"
    update_noise: float = 0.0
    clip: float = 0.0
    kernel: str = "rbf"
    anneal: float = 1.0
    options: Options = ()
    hidden: str = "200-200"
    trainer: str = "auto"
    lr_decay: float = 1.0
    depth: int = 7
    rounds: int = 0
    optimizer: str = "sgd"
    omits_frozen_layers: bool = False
    """Whether the flat model leaves out the frozen layers that the factory always makes alike."""

    @property
    def draws_start(self) -> bool:
        """Whether the learner makes the first model, which is then neither zeros nor a file."""
        return self.init in ("auto", "sphere")


@dataclass(frozen=True)
class Deal:
    """The configuration keys that decide which rows a client gets in a trial.

    Attributes:
        validation: Whether some of the rows that do not train serve to pick among candidates.
        spare: How many rows beyond its training rows a client may use; None for all that it has.
        holds_out: False if it needs no held-out rows, as where later shards stand in for them.
        in_time: Whether a client trains on its earliest rows, in order, and holds out the latest.
    """

    seed: int = 0
    partition: str = "iid"
    K: int = 1
    n: int = 0
    unseen: int = 0
    alpha: float = 0.5
    population: str = "held-out"
    noisy_clients: float = 0.0
    input_noise: float = 0.0
    dimension: int = 10
    spread: float = 0.5
    label_noise: float = 0.05
    tail: str = "gaussian"
    classes_per_client: int = 2
    validation: bool = False
    spare: int | None = None
    holds_out: bool = True
    in_time: bool = False
    drift: float = 0.0
    trains_on_slice: bool = False


def is_split(partition: str) -> bool:
    """Whether a partition divides all rows at once, so that its clients are not independent."""
    return partition not in ("auto", "iid", "dirichlet", "natural")


@dataclass(frozen=True)
class TrainedRows:
    """How a saved model's training rows were dealt. Only their owners can rebuild them."""

    fingerprints: tuple[str, ...]
    classes: str
    deal: Deal
    trial: int
    clients: tuple[str, ...]
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Plugin:
    """What the configuration key `key` names, as `module:factory`, and its own keys' values."""

    key: str
    reference: str
    options: Options = ()


@dataclass(frozen=True)
class MarginProbe:
    """Asks for sums of Φ(shift - scale * margin), for every scale and shift.

    There is one such grid for each of `cuts`, over the training rows from that share of a
    client's shards onwards.
    """

    scales: tuple[float, ...]
    shifts: tuple[float, ...]
    cuts: tuple[float, ...]


@dataclass(frozen=True)
class Wanted:
    """What a run must collect beside its risks, because something reads it afterwards.

    Attributes:
        models: The rounds after which the server keeps the model; 0 is the first model.
        margins: What the last evaluation sums over the training rows' margins.
        divergences: Whether clients say how far each noisy update is from pure noise.
        noise: Whether clients also send the sum of their noise.
    """

    models: tuple[int, ...] = ()
    margins: MarginProbe | None = None
    divergences: bool = False
    noise: bool = False

    def __or__(self, other: "Wanted") -> "Wanted":
        return Wanted(
            tuple(sorted({*self.models, *other.models})),
            self.margins or other.margins,
            self.divergences or other.divergences,
            self.noise or other.noise,
        )


@dataclass(frozen=True)
class Noise:
    """Private training: each row's gradient is cut to the length `clip`, and a step's sum gets
    Gaussian noise of `multiplier` times that length."""

    clip: float
    multiplier: float


@dataclass(frozen=True)
class Run:
    """One federation, as a node sees it.

    Attributes:
        algorithm: None if it has no hooks on the clients' side.
        personaliser: The algorithm that makes each client's own model before it is scored, if any.
        by_size: Whether clients count by their rows, in the mean model and in the risks.
        checkpoint: If set, the round whose model is the run's result. Later ones are not scored.
        tolerance: If set, a regression also counts the rows whose error is above it.
        row_sets: What its models are scored on; nothing if they make no predictions.
        counts_undrawn: Whether the population risk also covers clients that have not trained.
        metrics: Whether the study's metrics are measured: over all clients, or for each as well.
        noise: If set, clients train privately.
        is_masked: Whether its clients' sums are masked, so that it has no figure by client.
    """

    task: Task
    training: Training
    deal: Deal
    trial: int = 0
    repeat: int = 0
    rounds: int = 1
    algorithm: Plugin | None = None
    by_size: bool = False
    wanted: Wanted = Wanted()
    personaliser: Plugin | None = None
    checkpoint: int = 0
    tolerance: float = 0.0
    row_sets: tuple[RowSet, ...] = BY_CLIENT
    metrics: Literal["none", "overall", "by client"] = "overall"
    counts_undrawn: bool = False
    noise: Noise | None = None
    is_masked: bool = False

    @property
    def pools_rows(self) -> bool:
        """Whether every scored row of a site that trains weighs exactly 1.

        A total of counts with other public weights could be decoded into each site's count.
        """
        return self.is_masked and self.deal.partition == "natural"

    @property
    def last_scored(self) -> int:
        """The round whose model the run's figures are about."""
        return self.checkpoint or self.rounds

    @property
    def lr_ratio(self) -> float:
        """The factor by which the step size falls within each round."""
        return float(self.training.anneal ** (1 / self.rounds))

    def lr(self, round_: int) -> float:
        """Return the mean step size in a round, counted from 1."""
        lr = self.training.lr * self.training.lr_decay ** (round_ - 1)
        if (ratio := self.lr_ratio) == 1:
            return lr
        return lr * ratio ** (round_ - 1) * (ratio - 1) / math.log(ratio)


def dealt_names(count: int, *, unseen: bool = False) -> tuple[str, ...]:
    """Name the clients of a partition that has no names of its own, in sorted order."""
    return tuple(f"{'unseen' if unseen else 'client'}-{index:06d}" for index in range(count))


def unseen_rows(pool_rows: int, unseen: int) -> int:
    """The size of a dealt unseen client: independent of K and n, so that sweeps share it."""
    return min(100, pool_rows // (4 * unseen)) if unseen else 0


def sorted_labels(labels: set[str]) -> tuple[str, ...]:
    """Order class names by value if all are numbers, and otherwise as text."""
    try:
        return tuple(sorted(labels, key=lambda label: (float(label), label)))
    except ValueError:
        return tuple(sorted(labels))


def split_names(value: str) -> tuple[str, ...]:
    """Split the value of a key that lists names."""
    return tuple(name.strip() for name in value.split(",") if name.strip())


def read_only(array: Array) -> Array:
    """Return a view of `array` that cannot be written through."""
    view: Array = np.asarray(array).view()
    view.flags.writeable = False
    return view
