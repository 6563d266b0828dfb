"""Plain descriptions of a model: its task, its layout, and how it is trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.data import Column, Scaling

Options: TypeAlias = tuple[tuple[str, bool | int | float | str], ...]
"""Values for plug-ins' own keys, by the names of their fields."""
RowGradients: TypeAlias = list[tuple[Array, Array]]
"""For each piece of the trained parameters in turn, two factors [rows, a] and [rows, b]. A row's
gradient by that piece is their outer product. On a GPU, the factors are tensors."""
PartKind: TypeAlias = Literal["weights", "intercept", "buffers", "counters"]
PARTS: tuple[PartKind, ...] = ("weights", "intercept", "buffers", "counters")
NODES_LEARNER = "nodes:learner"
"""The key `model` where the nodes of another app bring their own."""
SHARED_GRAM_ROWS = 512
"""Up to this n, one Gram matrix of a client's rows is kept, and serves the shards of every R."""
TrainerName: TypeAlias = Literal["auto", "plain", "fused", "side-by-side", "captured"]


@dataclass(frozen=True)
class Target:
    """What is predicted.

    Attributes:
        name: As a `Family` lists it.
        risk, guess: What its risk and its constant guess are called.
        highest_risk: Certificates need it to be 1.
    """

    name: str
    risk: str
    guess: str
    highest_risk: float


CLASSES = Target("classes", "error rate", "guessing the commonest class", 1.0)


NUMBER = Target("number", "squared error", "predicting the mean", math.inf)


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
        """Mark the entries of each of a network's tensors that passes a test, [size]."""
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
    """The keys that a learner acts on, resolved. A family may have defaults in place of these."""

    model: str = "svm"
    seed: int = 0
    init: str = "auto"
    epochs: int = 1
    steps: int = 0
    batch_size: int = 20
    lr: float = 0.03
    weight_decay: float = 0.0
    momentum: float = 0.0
    proximal: float = 0.0
    features: int = 4000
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
    trainer: TrainerName = "auto"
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
