"""What a certificate is: its conditions, the evidence that it needs, and its value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from clients.protocol.algorithm import Algorithm, Round
from clients.protocol.arrays import Array, Arrays
from clients.protocol.data import MADE_CLIENTS, Repeats
from clients.protocol.messages import ROWS, ModelInfo, Sums
from clients.protocol.run import RowSet, is_split
from fedgen_flwr.bounds.risk import FEWEST_SAMPLES
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.evidence import Evidence
from fedgen_flwr.config.keys import Resolved
from strategies.schedule import Plan
from strategies.stack import RunProgress

TOO_FEW_ROWS = f"it needs at least {FEWEST_SAMPLES} training rows"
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

    pretrained: bool
    unknown: bool
    same_data: bool
    brings_scaling: bool
    candidates: int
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
class Conditions:
    """What is true of a setting before it runs.

    Attributes:
        floor: See `Setting`.
        candidates: Among how many settings `tune` picks. The pick depends on the training rows.
        repeats: The signs that the rows are not independent.
    """

    config: Resolved
    model: ModelInfo
    algorithm: Algorithm
    history: History
    floor: int
    candidates: int = 1
    repeats: Repeats = field(default_factory=Repeats)

    @property
    def has_independent_clients(self) -> bool:
        """False where one division of all rows made the clients."""
        return not (is_split(self.config.partition) or self.config.client_column == MADE_CLIENTS)

    def about(self, rows: RowSet) -> About:
        """Return what a bound on the risk is about, if it comes from this set of rows.

        A split by class leaves rows independent only given their labels, so it is for those labels.
        """
        is_held_out = rows == RowSet.HELD_OUT
        about = About(tolerance=self.config.error_tolerance)
        if self.config.population == "test":
            about = replace(about, rows="test split" if is_held_out else "training split")
        by_class = not self.has_independent_clients and self.config.partition != "unequal"
        if by_class and about.rows != "test split":
            about = replace(about, class_mix="held-out" if is_held_out else "training")
        return about


@dataclass(frozen=True)
class FinishedRun:
    """A run with its final `model` [parameters], and all `repeats` if it is the first of them."""

    conditions: Conditions
    plan: Plan
    progress: RunProgress
    model: Array
    repeats: Sequence[RunProgress]

    def clients(self, rows: RowSet) -> Array:
        """Mark the clients that the risk on a set of rows is about."""
        return self.plan.counted if rows == RowSet.HELD_OUT else self.plan.visits > 0

    def sizes(self, rows: RowSet) -> Array:
        """Return how many rows of that set each of those clients was scored on."""
        return self.progress.by_client[ROWS][rows][: len(self.plan.clients)][self.clients(rows)]

    def weights(self, rows: RowSet) -> Array:
        """Return the weights of the same clients."""
        return self.plan.weights[self.clients(rows)]

    @property
    def loss(self) -> str:
        """The name of the loss between 0 and 1 that the bounds are about."""
        return "risk" if self.plan.run.task.classes else "beyond_tolerance"


@dataclass(frozen=True)
class Granted:
    """A bound that holds with probability 1 - delta, unless it is about an expected gap."""

    name: str
    evidence: Evidence
    about: About


@dataclass(frozen=True)
class Withheld:
    """A bound whose condition fails. The reason follows the word 'because'."""

    name: str
    reason: str


Verdicts = Iterator[Granted | Withheld]


class Certificate:
    """One or a few bounds that rest on the same evidence.

    Attributes:
        uses_training_rows: If so, its bounds must hold for every candidate that `tune` had.
        takes_groups: Whether they hold where only groups of rows are independent.
    """

    uses_training_rows = False
    takes_groups = False

    def applies(self, plan: Plan) -> bool:
        """Whether it has anything to say of such a run; by default of a classifier's last model."""
        return bool(plan.run.task.classes) and not plan.run.checkpoint

    def wants(self, conditions: Conditions, plan: Plan) -> Plan:
        """Return the plan with the measurements and the kept models that this certificate needs."""
        return plan

    def observe(self, plan: Plan, round_: Round, sums: Sums) -> Arrays:
        """Return what to add to a run's `tallies`, given the sums of a round's training."""
        return {}

    def judge(self, run: FinishedRun) -> Verdicts:
        """Yield its bounds on a run, or why they are withheld; nothing if they do not apply."""
        raise NotImplementedError

    def judge_all(self, runs: Sequence[FinishedRun]) -> list[Verdicts]:
        """Judge many runs. Override it in place of `judge` where that is much faster."""
        return [self.judge(run) for run in runs]
