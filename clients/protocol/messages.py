"""The requests that a node answers, and its replies."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, TypeAlias

import numpy as np

from clients.protocol.terms import Array, DataSpec, Layout, Run, Scaling, Schema, TrainedRows

CACHE_SHARE = 0.65
"""The share of the key `memory` that nodes may spend on encoded rows."""

Mode: TypeAlias = Literal["sum", "each", "relay", "pooled"]
"""How a run's clients train, and what comes back.

sum: side by side; their weighted sum. each: the same, and every client's model too. relay: one
after another, each from the weights of the one before. pooled: as one client with all the shards.
"""


@dataclass(frozen=True)
class Describe:
    """`describe`: which clients, how many rows, what columns?"""

    data: DataSpec


@dataclass(frozen=True)
class ClientInfo:
    """A client that exists in the data. `rows` leaves out the slice reserved for scaling."""

    name: str
    rows: int
    commonest_share: float


@dataclass(frozen=True)
class Description:
    """A node's data. `site` is empty for a simulated node, which can host any client."""

    site: str
    nodes: int
    schema: Schema
    scaling: Scaling | None
    clients: tuple[ClientInfo, ...]
    rows: int
    test_rows: int
    fingerprint: str
    notes: tuple[str, ...] = ()
    unseen: bool = False
    min_rows: int = 0


@dataclass(frozen=True)
class Setup:
    """What every request after the first starts from.

    `schema` and `fingerprints` are what the nodes described, `known` the rows that the first
    model was trained on, and `cache_bytes` what a node may spend on encoded rows.
    """

    data: DataSpec
    schema: Schema
    fingerprints: tuple[str, ...]
    known: tuple[TrainedRows, ...] = ()
    cache_bytes: int = 1 << 30


@dataclass(frozen=True)
class SumColumns:
    """`statistics`: sum the inputs over each client's reserved slice."""

    setup: Setup


@dataclass(frozen=True)
class ColumnSums:
    """`sums` is [clients, 3, inputs + 1], where the last column is a regression's label.

    The three are the values' count, their sum, and their squared distances from their own mean.
    """

    clients: tuple[str, ...]
    sums: Array


@dataclass(frozen=True)
class Inspect:
    """`describe`: can these runs be dealt and trained, and what are their models like?"""

    setup: Setup
    runs: tuple[Run, ...]
    trials: int
    timed: bool = False


@dataclass(frozen=True)
class TensorInfo:
    """One of a network's tensors. A tied one has several names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelInfo:
    """One run's model.

    Attributes:
        rows_per_second: 0 unless it was timed.
        tensors: A network's tensors, in the order in which they lie in a flat model.
        pretrained: Whether the learner's own first model holds values that no seed explains.
    """

    layout: Layout
    device: str
    notes: tuple[str, ...] = ()
    rows_per_second: float = 0.0
    tensors: tuple[TensorInfo, ...] = ()
    pretrained: bool = False


@dataclass(frozen=True)
class Initialise:
    """`describe`: make these runs' first models, [runs, parameters]."""

    setup: Setup
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Seats:
    """A seat is one client in one run. Every array is [seats], sorted by run and then client.

    It is the ragged form of [runs, clients], as the runs of a stack differ in K.
    """

    run: Array
    client: Array
    rows: Array
    """The client's n; 0 for an unseen client."""
    weight: Array
    parts: Array
    """Into how many shards its rows are cut (under `steps`: into how many rounds its steps)."""
    part: Array
    """The one to train on now, or -1."""
    seen: Array
    """How many it has trained on before this round."""

    def take(self, index: Array, run: Array) -> "Seats":
        """Select seats, and number their runs anew as `run`."""
        columns = (self.client, self.rows, self.weight, self.parts, self.part, self.seen)
        return Seats(run, *(column[index] for column in columns))

    def of_run(self, run: int) -> range:
        """The seats of one run."""
        first, stop = np.searchsorted(self.run, (run, run + 1))
        return range(first, stop)


@dataclass(frozen=True)
class MarginProbe:
    """Asks for sums of Φ(shift - scale * margin), for every scale and shift.

    There is one such grid for each of `cuts`, over the training rows from that share of a
    client's shards onwards.
    """

    scales: tuple[float, ...]
    shifts: tuple[float, ...]
    cuts: tuple[float, ...]


@dataclass(frozen=True)
class Work:
    """`train` and `evaluate`: score the runs marked `scored`, and train the seats with a part.

    As `statistics`, with `calibrate`: estimate the models' buffers anew on the rows seen so far.
    """

    setup: Setup
    round: int
    mode: Mode
    runs: tuple[Run, ...]
    models: Array
    """[runs, parameters], after the round before this one."""
    names: tuple[str, ...]
    seats: Seats
    scored: Array
    probed: Array
    probe: MarginProbe | None = None
    carried: Array | None = None
    """[runs, parameters]: where a relay has got to, if it did not start on this node."""
    calibrate: bool = False


@dataclass(frozen=True)
class Trained:
    """The outcome of local training. A client whose model is not finite is in no sum."""

    sums: Array
    """[runs, parameters], float64, weighted."""
    receipts: Array
    """[seats, 2]; see `receipt`."""
    finite: Array
    """[seats]."""
    models: Array | None = None
    """[seats, parameters] in mode 'each'; the last client's, [runs, parameters], in a relay."""
    noise: Array | None = None
    """[runs, parameters]: the weighted sum of the update noise."""
    divergences: Array | None = None
    """[seats, 2]: the noisy update's KL divergence from the prior, and its log density ratio."""


@dataclass(frozen=True)
class Scores:
    """Sums over rows: named ones [seats], and weighted sums over a run's clients [runs, ...]."""

    by_seat: dict[str, Array] = field(default_factory=dict)
    by_run: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Done:
    """The reply to `Work`."""

    trained: Trained | None
    scores: Scores
    notes: tuple[str, ...] = ()


Request: TypeAlias = Describe | SumColumns | Inspect | Initialise | Work


def receipt(positions: Array) -> tuple[int, int]:
    """Return the count and a digest of the positions, among a client's own rows, of a shard."""
    digest = blake2b(positions.astype("<i8", copy=False).tobytes(), digest_size=7).digest()
    return len(positions), int.from_bytes(digest)
