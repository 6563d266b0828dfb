"""The model that runs start from, and what is known of the rows that it has seen."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec, Schema
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import as_spelt, fold
from clients.protocol.messages import ModelInfo, Setup
from clients.protocol.model import Layout, Training
from clients.protocol.run import TrainedRows
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.setting import History
from fedgen_flwr.model.saved import SavedModel, has_card, open_model
from fedgen_flwr.results import migrate
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.fingerprints import require_same_code


@dataclass(frozen=True)
class PlainWeights:
    """Named tensors from a file that says nothing of how they were trained."""

    name: str
    tensors: dict[str, Array]

    @classmethod
    def read(cls, path: Path) -> "PlainWeights":
        """Read safetensors, or a weights-only .pt file."""
        return cls(str(path), _read_tensors(path))

    def flat(self, layout: Layout) -> Array:
        """Return the tensors as a flat model, [parameters], or refuse them if they do not fit."""
        if not layout.tensors:
            sizes = [tensor.size for tensor in self.tensors.values()]
            if sizes != [layout.size]:
                raise InputError(
                    f"{self.name} has tensors of {listing(sizes)} values. This model "
                    f"takes one tensor of {layout.size}."
                )
            return next(iter(self.tensors.values())).ravel()
        if extra := self.tensors.keys() - {name for t in layout.tensors for name in t.names}:
            raise InputError(
                f"{self.name} has the tensors {listing(sorted(extra), 4)}, which the model "
                "lacks. Save the state_dict of this very module."
            )
        pieces = []
        for wanted in layout.tensors:
            found = next((self.tensors[n] for n in wanted.names if n in self.tensors), None)
            if (
                found is None
                or found.size != wanted.size
                or (found.shape != wanted.shape and found.size > 1)
            ):
                raise InputError(
                    f"{self.name} has no tensor {wanted.names[0]!r} of shape "
                    f"{wanted.shape}. Save the state_dict of this very module."
                )
            pieces.append(found.ravel())
        return np.concatenate(pieces, dtype=np.float32)


class FirstModel:
    """What the key `init` names. If that is a word, `source` is None and the seed makes it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.source: SavedModel | PlainWeights | None = None
        self.card: ModelCard | None = None
        if not config.names_a_first_model:
            return
        if (path := Path(config.init).expanduser()).is_file() and not has_card(path):
            self.source = PlainWeights.read(path)
            return
        self.source = open_model(config.init, config.output_dir)
        here = replace(self.source.card.data, dataset=config.dataset, data_dir=config.data_dir)
        self.card = migrate.recognising(self.source.card, here)
        if not config.accept_edits:
            require_same_code(self.card.code, "accept-edits=true")

    @property
    def known_rows(self) -> tuple[TrainedRows, ...]:
        """The rows that the model is known to have been trained on."""
        return self.card.trained_on if self.card else ()

    @property
    def is_plain(self) -> bool:
        """Whether the model has no card, so that it takes a table as it is, with sorted classes."""
        return isinstance(self.source, PlainWeights)

    @property
    def has_frozen_layers(self) -> bool:
        """Whether the model brings the values of frozen layers, which the factory may lack."""
        return self.is_plain or bool(self.card and not self.card.training.omits_frozen_layers)

    def in_its_terms(self, schema: Schema, data: DataSpec) -> Schema:
        """Take over what followed from counting its own rows, since other rows count otherwise.

        That is which class is positive, and which categories and gaps are inputs.
        """
        if not self.card:
            return schema
        own = self.card.schema
        classes = [as_spelt(name, own.classes) if own.columns else name for name in schema.classes]
        if not data.names_classes and set(own.classes) == set(classes):
            schema = replace(schema, classes=own.classes)
        kinds = {column.name: column.kind for column in schema.columns}
        if own.columns and kinds.keys() == {column.name for column in own.columns}:
            fits = all(kinds[column.name] in (column.kind, "empty") for column in own.columns)
            schema = schema.with_columns(own.columns) if fits else schema
        return schema

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of the model's numbers, by which `resume` notices another model."""
        if self.source is None:
            return {}
        named = (
            self.source.tensors
            if isinstance(self.source, PlainWeights)
            else {"": self.source.parameters}
        )
        content = b"".join(named[name].tobytes() for name in sorted(named))
        return {"first model": sha256(content).hexdigest()[:16]}

    def require_fit(self, setup: Setup, training: Training, info: ModelInfo) -> None:
        """Refuse the model if its parameters would mean something else to this learner."""
        if isinstance(self.source, SavedModel):
            self.source.require_fit(setup.schema, training, info.layout)
        elif self.source:
            self.source.flat(info.layout)

    def parameters(self, info: ModelInfo) -> Array:
        """Return the first model as a flat model of this learner."""
        assert self.source
        return (
            self.source.parameters
            if isinstance(self.source, SavedModel)
            else self.source.flat(info.layout)
        )

    def history(self, setup: Setup, info: ModelInfo) -> History:
        """Return what the model may have learned from the rows of this study."""
        here = set(setup.fingerprints)
        pretrained = self.card.pretrained if self.card else bool(self.source) or info.pretrained
        # A private model does not say which data it has seen.
        other_data = any(not set(rows.fingerprints or [""]) <= here for rows in self.known_rows)
        unknown = (pretrained or other_data) and not self._config.independent_init
        same_data = any(set(rows.fingerprints) & here for rows in self.known_rows)
        mu, runs = self._privacy_spent(setup) or (math.inf if unknown or same_data else 0.0, 0)
        return History(
            pretrained=pretrained,
            unknown=unknown,
            same_data=same_data,
            mu=mu,
            private_runs=runs,
            is_vouched_for=(pretrained or other_data) and not unknown,
            brings_scaling=bool(self.card and setup.schema.columns),
            candidates=self.card.picked_from if self.card else 1,
        )

    def _privacy_spent(self, setup: Setup) -> tuple[float, int] | None:
        """Return a private model's μ and runs. They count in any case, as it names no data."""
        if not (self.card and (spent := self.card.privacy)):
            return None
        # Its ε is for its own unit, and leaves out the rows that it was picked on.
        is_alike = fold(self.card.data.group_column) == fold(setup.data.group_column)
        covers_all = is_alike and self.card.picked_from == 1 and not spent.rests_on_statement
        if not spent.covers_the_file and setup.schema.columns:  # its scaling would be passed on
            covers_all = False
        return (spent.mu if covers_all or self._config.independent_init else math.inf), spent.runs

    def clients_met(self, setup: Setup, clients: Iterable[str]) -> frozenset[str]:
        """Return the named clients that helped to train it, and so cannot be unseen."""
        met: set[str] = set()
        for rows in self.known_rows:
            mixed = rows.deal.partition != "natural" and rows.fingerprints == setup.fingerprints
            met.update(clients if mixed else rows.clients)
        return frozenset(met)


def _read_tensors(path: Path) -> dict[str, Array]:
    if path.suffix.lower() not in (".pt", ".pth"):
        try:
            return safetensors.numpy.load_file(path)
        except (SafetensorError, TypeError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Give a results folder, a "
                "safetensors file of float32 tensors, or a state_dict saved as .pt."
            ) from None
    if find_spec("torch") is None:
        raise InputError(f"{path} needs PyTorch here. Save it as safetensors instead.")
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # a foreign pickle can fail in any way
        raise InputError(
            f"{path} is not a plain state_dict, and FedGen runs no pickled code. Save "
            "it with torch.save(module.state_dict(), path)."
        ) from None
