"""Plain descriptions of a run: how rows are dealt to its clients, and what they do with them."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, TypeAlias

from clients.protocol.model import Options, Task, Training

Population: TypeAlias = Literal["held-out", "test"]
Tail: TypeAlias = Literal["gaussian", "exponential", "weibull"]


class RowSet(StrEnum):
    """A set of each client's rows. Its value is the first word of the columns measured on it.

    Attributes:
        TRAINED: The rows that the client has trained on so far.
        HELD_OUT: The rows that a client which trains keeps aside.
        UNSEEN: All rows of a client that never trains.
        VALIDATION: The rows on which candidates are picked and a threshold is set.
        NEXT, LATEST: The next shard and the held-out rows, at the clients that train next.
        DEALT: The trained rows of a client that trains, followed by its held-out rows.
        RESERVED: The slice on which the scaling and the bins are fitted.
        ALL: All rows of the client.
    """

    TRAINED = "empirical"
    HELD_OUT = "population"
    UNSEEN = "unseen"
    VALIDATION = "validation"
    NEXT = "next"
    LATEST = "latest"
    DEALT = "dealt"
    RESERVED = "reserved"
    ALL = "all"


REPORTED = (RowSet.TRAINED, RowSet.HELD_OUT, RowSet.UNSEEN)
"""The sets on which a study reports each of its measures."""


@dataclass(frozen=True)
class Partition:
    """The configuration keys that decide which rows a client gets in a trial.

    Attributes:
        validation: Whether some of the rows that do not train serve to pick among candidates.
        spare: How many rows beyond its training rows a client may use; None for all that it has.
        holds_out: False if it needs no held-out rows, as where later shards stand in for them.
        in_time: Whether a client trains on its earliest rows, in order, and holds out the latest.
    """

    seed: int = Training.seed
    partition: str = "iid"
    K: int = 1
    n: int = 0
    unseen: int = 0
    alpha: float = 0.5
    population: Population = "held-out"
    noisy_clients: float = 0.0
    input_noise: float = 0.2
    dimension: int = 10
    spread: float = 0.5
    label_noise: float = 0.05
    tail: Tail = "gaussian"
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
    deal: Partition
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
class Measurement:
    """A statistic that a run's clients sum, on which of their rows, and with which model.

    Attributes:
        rows: The sets over which the server gets the total of all clients.
        by_client: The sets on which it gets each client's own figures, for the last model.
        model: 'personal' is each client's own model. With 'none', no row is scored.
        last_only: Whether it is measured for the last model alone, and not at each evaluation.
    """

    name: str
    statistic: Plugin
    rows: tuple[RowSet, ...]
    by_client: tuple[RowSet, ...] = ()
    model: Literal["none", "global", "personal"] = "global"
    last_only: bool = False

    @property
    def sets(self) -> list[RowSet]:
        """The sets that it is made on, in total or by client."""
        return list(dict.fromkeys(self.rows + self.by_client))

    def key(self, rows: RowSet) -> str:
        """Return the name under which a reply has this measurement's arrays for a set of rows."""
        return f"{rows}/{self.name}"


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
        sends_model: See `Algorithm`. It is for the server's audit; a node goes by the algorithm.
        personaliser: The algorithm that makes each client's own model before it is scored, if any.
        by_size: Whether clients count by their rows, in the mean model and in the risks.
        checkpoint: If set, the round whose model is the run's result. Later ones are not scored.
        measurements: What its clients sum at an evaluation; nothing if it makes no predictions.
        counts_undrawn: Whether the population risk also covers clients that have not trained.
        noise: If set, clients train privately.
        is_masked: Whether its clients' sums are masked, so that it has no figure by client.
        fault: What its `faulty` clients do, if it has any.
    """

    task: Task
    training: Training
    deal: Partition
    trial: int = 0
    repeat: int = 0
    rounds: int = 1
    algorithm: Plugin | None = None
    by_size: bool = False
    personaliser: Plugin | None = None
    checkpoint: int = 0
    measurements: tuple[Measurement, ...] = ()
    counts_undrawn: bool = False
    noise: Noise | None = None
    is_masked: bool = False
    fault: Plugin | None = None
    faulty: tuple[str, ...] = ()
    sends_model: bool = True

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

    def is_final(self, round_: int) -> bool:
        """Whether a request of this round is about the last scored model, or about no model."""
        return not 0 < round_ <= self.last_scored

    def due_in(self, round_: int) -> list[Measurement]:
        """Return the measurements that are made if the run is scored in a request of this round."""
        return [one for one in self.measurements if self.is_final(round_) or not one.last_only]

    @property
    def lr_ratio(self) -> float:
        """The factor by which the step size falls within each round."""
        return self.training.anneal ** (1 / self.rounds)

    def lr(self, round_: int) -> float:
        """Return the mean step size in a round, counted from 1."""
        lr = self.training.lr * self.training.lr_decay ** (round_ - 1)
        if (ratio := self.lr_ratio) == 1:
            return lr
        return lr * ratio ** (round_ - 1) * (ratio - 1) / math.log(ratio)


def dealt_names(count: int, *, unseen: bool = False) -> tuple[str, ...]:
    """Name the clients of a partition that has no names of its own, in sorted order."""
    return tuple(f"{'unseen' if unseen else 'client'}-{index:06d}" for index in range(count))


def is_dealt_unseen(name: str) -> bool:
    """Whether `dealt_names` gives this name to an unseen client."""
    return name.startswith("unseen")


def unseen_rows(pool_rows: int, unseen: int) -> int:
    """The size of a dealt unseen client: independent of K and n, so that sweeps share it."""
    return min(100, pool_rows // (4 * unseen)) if unseen else 0
