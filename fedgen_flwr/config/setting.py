"""A setting: one combination of keys, resolved, with all that is known of it before it runs."""

from dataclasses import dataclass, field

from clients.protocol.algorithm import Algorithm
from clients.protocol.data import MADE_CLIENTS, Repeats
from clients.protocol.messages import ModelInfo
from clients.protocol.model import Layout, Training
from clients.protocol.plugins import overrides
from clients.protocol.run import Partition, Plugin
from fedgen_flwr.config.catalogue import Value
from fedgen_flwr.config.keys import Config

UNKNOWN_HISTORY = (
    "the first model brings weights that may have been fitted on these rows. If it never saw "
    "them, say so with independent-init=true"
)


@dataclass(frozen=True)
class History:
    """What a first model may have learned from a study's rows.

    Attributes:
        pretrained, candidates: See `ModelCard`.
        unknown: It may have seen any row, for all that FedGen was told.
        same_data: It was trained on some of these rows, which are kept out of the held-out ones.
        brings_scaling: A table's scaling came with it.
        mu: What it has spent of these rows' privacy, in `private_runs` runs; infinite if unknown.
        is_vouched_for: Only the user's statement says that it has not seen these rows.
    """

    pretrained: bool = False
    unknown: bool = False
    same_data: bool = False
    brings_scaling: bool = False
    candidates: int = 1
    mu: float = 0.0
    private_runs: int = 0
    is_vouched_for: bool = False

    def spoils_held_out_rows(self) -> str:
        """Return why no bound on held-out rows can be given, or ''."""
        if self.unknown:
            return UNKNOWN_HISTORY
        if not self.candidates:
            return (
                "the first model may have been chosen by these held-out rows, and its file does "
                "not say among how many. Give init the results folder that made it"
            )
        return ""


@dataclass(frozen=True)
class Setting:
    """A resolved combination of keys.

    Attributes:
        labels: Its columns in the tables; None under another plug-in's own key.
        chosen: The keys whose value is the user's choice, and not a default.
        set_by_sweep: The keys whose default would be another, were it run alone.
        plugin, algorithm: The strategy or the exact solver, by its name and as an object.
        floor: If some named clients were too small to be drawn, all that were have more rows.
        has_fitted_rounds: Whether R was changed, for the smallest client or for the cell rule.
        has_cell_rule: Whether its algorithm sums rows exactly, under a `min-count`.
        left_out: The client that `unseen=each` keeps out of this setting.
        repeats: The signs that the rows are not independent.
        model, history: What a node says of the model, and what the first model may have seen.
            The planner fills these in, and the `candidates`.
        candidates: Among how many settings `tune` picks. The pick depends on the training rows.
        stage: How often the study had been extended when the setting joined it.
    """

    config: Config
    labels: dict[str, Value | None]
    chosen: frozenset[str]
    set_by_sweep: tuple[str, ...]
    training: Training
    deal: Partition
    plugin: Plugin
    algorithm: Algorithm
    repeats: Repeats
    floor: int
    has_cell_rule: bool
    has_fitted_rounds: bool = False
    left_out: str = ""
    model: ModelInfo = field(default_factory=lambda: ModelInfo(Layout(0), ""))
    history: History = field(default_factory=History)
    candidates: int = 1
    stage: int = 0

    @property
    def all_rows(self) -> bool:
        """Whether a client trains on all its rows in each round."""
        return self.algorithm.all_rows or self.config.schedule == "epochs"

    @property
    def selects(self) -> bool:
        """Whether its algorithm picks each round's clients."""
        return overrides(self.algorithm, Algorithm, "select")

    @property
    def beyond_theory(self) -> str:
        """Why no bound from the training rows is given, or ''. Held-out rows need no theory."""
        if self.config.has_fault:
            return "faulty clients do not train as the theory assumes"
        if self.selects:
            return "the strategy selects clients by what they have sent"
        return "FedGen cannot tell what a Flower strategy does" if self.algorithm.is_opaque else ""

    @property
    def uses_shards_once(self) -> bool:
        """Whether every round trains on rows that are new to the model."""
        return self.config.schedule == "shards" and self.config.passes == 1 and not self.all_rows

    @property
    def has_independent_clients(self) -> bool:
        """False where one division of all rows made the clients."""
        return not (self.config.is_split or self.config.client_column == MADE_CLIENTS)
