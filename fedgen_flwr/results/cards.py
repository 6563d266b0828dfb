"""What is stored beside a model's parameters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

from pydantic import TypeAdapter

from clients.learners.family import Family
from clients.learners.registry import FAMILIES, family_of
from clients.protocol.data import NAMED_DATASETS, DataSpec, Schema, sorted_labels
from clients.protocol.model import Layout, Task, Training
from clients.protocol.run import TrainedRows

Fields: TypeAlias = dict[str, Any]
PRIVATE_DATA = "(private)"


@dataclass(frozen=True)
class Privacy:
    """A model's differential privacy, for each training row or group.

    Attributes:
        mu: Its Gaussian privacy, from which ε follows for any δ.
        runs: How many runs on the same rows that adds up, with those of its first models.
        rests_on_statement: Whether it holds only given `independent-init`, and so for these rows.
        covers_the_file: False if its scaling and categories came from the rows, without noise.
    """

    epsilon: float
    delta: float
    mu: float
    runs: int = 1
    rests_on_statement: bool = False
    covers_the_file: bool = False


@dataclass(frozen=True)
class ModelCard:
    """How to read rows for a model, how to rebuild it, and which rows it has been trained on.

    Attributes:
        pretrained: Whether it descends from weights whose training FedGen has no record of.
        picked_from: Among how many models it was chosen by their held-out risks, multiplied over
            the models that it descends from; 0 if that was not recorded.
        code: The fingerprint of the user's code that it needs.
        threshold: The score from which a row is flagged, under `target-sensitivity`.
        title: That of its family.
        findings: The entries of the server's last state that the algorithm `stores`, flattened.
        lacks_own_layers: Whether clients kept some layers, which it has untrained.
        privacy: None unless it has an ε.
        recalibrated_on: A hash of each table to which its intercept was refitted after its study.
    """

    data: DataSpec
    schema: Schema
    task: Task
    training: Training
    layout: Layout
    trained_on: tuple[TrainedRows, ...]
    pretrained: bool = False
    picked_from: int = 0
    code: dict[str, str] = field(default_factory=dict)
    threshold: float | None = None
    title: str = ""
    findings: dict[str, list[float]] = field(default_factory=dict)
    privacy: Privacy | None = None
    lacks_own_layers: bool = False
    recalibrated_on: tuple[str, ...] = ()

    def picked_among(self, candidates: int) -> "ModelCard":
        """Return the card of a model that was chosen among so many runs of its own study."""
        return replace(self, picked_from=self.picked_from * candidates)

    def to_share(self) -> "ModelCard":
        """Return a private model's card without the hashes that could test a guess at a row."""
        if not self.privacy:
            return self
        dataset = self.data.dataset if self.data.dataset in NAMED_DATASETS else PRIVATE_DATA
        data = replace(self.data, dataset=dataset, data_dir="")  # a file may be named by its hash
        trained_on = tuple(replace(rows, fingerprints=()) for rows in self.trained_on)
        return replace(self, data=data, trained_on=trained_on)

    @property
    def family(self) -> Family:
        """What kind of model it is. The user's code is imported only if it declared one."""
        model = self.training.model
        return family_of(model) if self.title else FAMILIES.get(model, Family())

    @property
    def label_numbers(self) -> dict[str, int]:
        """The class of each label. The key `classes` may have joined several into one."""
        classes, joins = self.schema.classes, self.data.classes != "all"
        parts = {p: at for at, name in enumerate(classes) for p in name.split(",") if joins}
        return parts | {name: at for at, name in enumerate(classes)}

    @property
    def listed_order(self) -> list[int]:
        """The classes as an estimator or an export lists them: sorted, unless a key named them."""
        classes = self.schema.classes
        listed = sorted_labels(set(classes)) if self.data.classes == "all" else classes
        return [classes.index(name) for name in listed]


@cache
def _adapter() -> TypeAdapter[ModelCard]:
    return TypeAdapter(ModelCard)


def card_from(fields: Fields) -> ModelCard:
    """Build a card from its JSON."""
    return _adapter().validate_python(fields)


def fields_of(card: ModelCard, names: set[str] | None = None) -> Fields:
    """Return a card as JSON has it: whole, or only the fields that are named."""
    return _adapter().dump_python(card, mode="json", include=names)


def as_changes(cards: Iterable[ModelCard]) -> Iterator[Fields]:
    """Yield the first card whole, and of each other card the fields that differ from the last."""
    before: Fields = {}
    for card in cards:
        fields = vars(card)
        changed = {
            name for name in fields if name not in before or fields[name] is not before[name]
        }
        yield fields_of(card, changed)
        before = fields
