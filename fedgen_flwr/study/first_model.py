"""The model that runs start from, and what is known of the rows that it has seen."""

import math
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from clients.protocol.arrays import Array, Arrays
from clients.protocol.data import DataSpec, Schema
from clients.protocol.labels import as_spelt, fold
from clients.protocol.messages import ModelInfo, Setup
from clients.protocol.model import Training
from clients.protocol.run import TrainedRows
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.setting import History
from fedgen_flwr.model.plain_weights import flat, read_tensors
from fedgen_flwr.model.saved import has_card, open_model
from fedgen_flwr.results import migrate
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.fingerprints import require_same_code


class FirstModel:
    """What the key `init` names. If that is a word, it has no `tensors`, and the seed makes it."""

    def __init__(self, config: Config) -> None:
        self._config, self._path = config, Path(config.init).expanduser()
        self.tensors: Arrays = {}
        self.card: ModelCard | None = None
        if not config.names_a_first_model:
            return
        if self._path.is_file() and not has_card(self._path):
            self.tensors = read_tensors(self._path)
            return
        self._saved = open_model(config.init, config.output_dir)
        self.tensors = {"model": self._saved.parameters}
        here = replace(self._saved.card.data, dataset=config.dataset, data_dir=config.data_dir)
        self.card = migrate.recognising(self._saved.card, here)
        if not config.accept_edits:
            require_same_code(self.card.code, "accept-edits=true")

    @property
    def known_rows(self) -> tuple[TrainedRows, ...]:
        """The rows that the model is known to have been trained on."""
        return self.card.trained_on if self.card else ()

    @property
    def is_plain(self) -> bool:
        """Whether the model has no card, so that it takes a table as it is, with sorted classes."""
        return bool(self.tensors) and not self.card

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
        content = b"".join(self.tensors[name].tobytes() for name in sorted(self.tensors))
        return {"first model": sha256(content).hexdigest()[:16]} if self.tensors else {}

    def require_fit(self, setup: Setup, training: Training, info: ModelInfo) -> None:
        """Refuse the model if its parameters would mean something else to this learner."""
        if self.card:
            self._saved.require_fit(setup.schema, training, info.layout)
        elif self.tensors:
            self.parameters(info)

    def parameters(self, info: ModelInfo) -> Array:
        """Return the first model as a flat model of this learner."""
        return self._saved.parameters if self.card else flat(self.tensors, info.layout, self._path)

    def history(self, setup: Setup, info: ModelInfo) -> History:
        """Return what the model may have learned from the rows of this study."""
        here = set(setup.fingerprints)
        pretrained = self.card.pretrained if self.card else bool(self.tensors) or info.pretrained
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
