"""A trained model as a safetensors file: the tensor 'model', and its card as JSON metadata."""

from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from clients.learners.base import Learner
from clients.learners.registry import make_learner
from clients.protocol.errors import InputError
from clients.protocol.specs import NODES_LEARNER, Array, Layout, Schema, Training
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.files import write_atomically
from fedgen_flwr.results.folder import Folder, find_folder
from fedgen_flwr.results.summary import FORMAT_VERSION, Headline, is_picked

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
            "card": TypeAdapter(ModelCard).dump_json(self.card).decode(),
        }
        write_atomically(path, safetensors.numpy.save({"model": self.parameters}, metadata))

    def learner(self, device: str) -> Learner:
        """Return what computes with it. Not part of the public interface."""
        training = replace(self.card.training, device=device, trainer="plain")
        learner = make_learner(self.card.task, training)
        if learner.layout.omitted != self.card.layout.omitted:
            raise InputError(
                f"The frozen layers that model={training.model} makes are not those that it was "
                "trained with, and FedGen does not store them. Put the earlier weights back."
            )
        return learner

    def require_fit(self, schema: Schema, training: Training, layout: Layout) -> None:
        """Refuse to start from this model where its parameters would mean something else."""
        own = self.card
        pairs: dict[str, tuple[object, object]] = {}
        if training.model != NODES_LEARNER:  # which stands for any; the layout must still fit
            pairs["model"] = own.training.model, training.model
        pairs["inputs"] = tuple(
            (s.shape, [(c.name, c.categories) for c in s.columns]) for s in (own.schema, schema)
        )  # type: ignore[assignment]
        for key in own.family.input_keys if training.features else ():  # 0 leaves them unused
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


def picked(card: ModelCard, candidates: int) -> ModelCard:
    """Return the card of a model that was chosen among the runs of its own study."""
    inherited = card.picked_from or int(len(card.trained_on) == 1)
    return replace(card, picked_from=inherited * candidates)


def candidates_of(headline: Headline) -> int:
    """Among how many runs a study chose its model. With one setting, it takes the first."""
    return int(headline["model"]["among"]) if is_picked(headline) else 1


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
        path = find_folder(reference, output_dir).path / MODEL_FILE
        if not path.exists() and "foreign" in Folder(path.parent).summary_to_resume():
            raise InputError(NOT_TRAINED_HERE.format(path.parent))
        if not path.exists():
            raise InputError(
                f"{path.parent} has no model yet. Let the study finish, or `fedgen resume` it."
            )
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} is from a later FedGen. Upgrade to open it.")
            parameters = file.get_tensor("model")
            card = TypeAdapter(ModelCard).validate_json(metadata["card"])
    except (OSError, SafetensorError, KeyError, TypeError, ValidationError):
        raise InputError(
            f"{path} is damaged, or is not a model that FedGen saved. Name the folder of a "
            f"finished study, or its {MODEL_FILE}. `fedgen evaluate` also takes plain weights, "
            "with model=module:factory."
        ) from None
    # A card of format 1 does not say how its model was chosen, but its folder does.
    in_its_folder = path.name == MODEL_FILE and path.with_name("summary.json").is_file()
    if not card.picked_from and in_its_folder:
        headline = Folder(path.parent).read_summary().get("headline")
        card = picked(card, candidates_of(headline)) if headline else card
    return SavedModel(parameters, card)
