"""A trained model as a safetensors file: the tensor 'model', and its card as JSON metadata."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from clients.learners.base import Learner
from clients.learners.registry import make_learner
from clients.protocol.arrays import Array
from clients.protocol.data import Schema
from clients.protocol.errors import InputError
from clients.protocol.model import NODES_LEARNER, Layout, Training
from fedgen_flwr.results import migrate
from fedgen_flwr.results.cards import ModelCard, card_from, fields_of
from fedgen_flwr.results.files import write_atomically
from fedgen_flwr.results.folder import find_folder
from fedgen_flwr.results.summary import FORMAT_VERSION

MODEL_FILE = "model.safetensors"
LAST_MODEL_FILE = "last-model.safetensors"
NOT_TRAINED_HERE = (
    "{} measures a model that FedGen did not train, so it holds no model and cannot be resumed. "
    "Use the app's own model, or run the app again."
)


@dataclass(frozen=True)
class SavedModel:
    """A flat model, [parameters], and its card."""

    parameters: Array
    card: ModelCard

    def save(self, path: Path) -> None:
        """Write the model to a file."""
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "card": json.dumps(fields_of(self.card)),
        }
        content = safetensors.numpy.save({"model": self.parameters}, metadata)
        # The library writes the metadata in a random order, and equal models are to be equal files.
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":"))
        write_atomically(path, content[:8] + header.encode().ljust(end - 8) + content[end:])

    def require_predictions(self) -> None:
        """Refuse a model that makes none. Not part of the public interface."""
        if not self.card.family.makes_predictions:
            raise InputError(
                f"model={self.card.training.model} gives estimates, and makes no predictions. For "
                "those, run the study with another model, such as logistic or linear."
            )

    def learner(self, device: str) -> Learner:
        """Return what computes with it. Not part of the public interface."""
        self.require_predictions()
        training = replace(self.card.training, device=device, trainer="plain")
        learner = make_learner(self.card.task, training)
        if learner.layout.omitted != self.card.layout.omitted:
            raise InputError(
                f"The frozen layers that model={training.model} makes are not those that it was "
                "trained with, and FedGen does not store them. Put the earlier weights back."
            )
        if learner.layout.tensors and learner.layout.size != len(self.parameters):
            raise InputError(
                f"model={training.model} has {learner.layout.size:,} values, and the saved model "
                f"{len(self.parameters):,}. Give the model that was trained."
            )
        return learner

    def require_fit(self, schema: Schema, training: Training, layout: Layout) -> None:
        """Refuse to start from this model where its parameters would mean something else."""
        own = self.card
        pairs: dict[str, tuple[object, object]] = {}
        if training.model != NODES_LEARNER:  # which stands for any; the layout must still fit
            pairs["model"] = own.training.model, training.model
        pairs["inputs"] = _inputs_of(own.schema), _inputs_of(schema)
        if training.features:  # 0 leaves them unused
            for key in own.family.input_keys:
                pairs[key] = getattr(own.training, key), getattr(training, key)
        if not schema.classes and own.training.solver == "exact":  # SGD scales the label
            raise InputError(
                f"init={training.init!r} is an exact regression, which cannot be trained further. "
                "Leave init out and fit all rows anew, or train the first model with solver=sgd."
            )
        pairs |= {"classes": (own.schema.classes, schema.classes), "layout": (own.layout, layout)}
        for name, (saved, asked) in pairs.items():
            if saved != asked:
                raise InputError(
                    f"init={training.init!r} was trained with {name} {saved!r}, and this study has "
                    f"{asked!r}. Make them the same, or leave init out."
                )


def _inputs_of(schema: Schema) -> object:
    return schema.shape, [(column.name, column.categories) for column in schema.columns]


def has_card(path: Path) -> bool:
    """Whether this file is a model that FedGen saved."""
    try:
        with safe_open(path, "numpy") as file:
            return "card" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def open_model(reference: str | Path, output_dir: str = "") -> SavedModel:
    """Open a model file, or the model that a results folder names."""
    path = Path(reference).expanduser()
    if not path.is_file():
        folder = find_folder(reference, output_dir)
        path = folder.path / MODEL_FILE
        if not path.exists():
            if "foreign" in folder.summary_to_resume():
                raise InputError(NOT_TRAINED_HERE.format(folder.path))
            raise InputError(
                f"{folder.path} has no model yet. Let the study finish, or `fedgen resume` it."
            )
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} is from a later FedGen. Upgrade to open it.")
            parameters = file.get_tensor("model")
            card = card_from(migrate.card_in_file(metadata, path))
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError(
            f"{path} is damaged, or is not a model that FedGen saved. Name the folder of a "
            f"finished study, or its {MODEL_FILE}. `fedgen evaluate` also takes plain weights, "
            "with model=module:factory."
        ) from None
    return SavedModel(parameters, card)
