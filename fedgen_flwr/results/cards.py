"""What is stored beside a model's parameters."""

from dataclasses import dataclass, field

from clients.protocol.specs import DataSpec, Layout, Schema, Task, TrainedRows, Training


@dataclass(frozen=True)
class ModelCard:
    """How to read rows for a model, how to rebuild it, and which rows it has been trained on.

    Attributes:
        pretrained: Whether it descends from weights whose training FedGen has no record of.
        picked_from: Among how many models it was chosen by their held-out risks, multiplied over
            the models that it descends from; 0 if that was not recorded.
        code: The fingerprint of the user's code that it needs.
        threshold: The score from which a row is flagged, under `target-sensitivity`.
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
