"""The requests that a node answers, and its replies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, Literal, TypeAlias

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.data import DataSpec, Repeats, Scaling, Schema
from clients.protocol.errors import Note
from clients.protocol.model import Layout
from clients.protocol.run import Deal, Plugin, RowSet, Run, TrainedRows
from clients.protocol.scores import ClientScores, ScoresBySet, TotalsBySet

CACHE_SHARE = 0.65
"""The share of the key `memory` that nodes may spend on encoded rows."""

SILENT = "sent no model"
"""In a reply's `evidence` the weight of such clients, and in its `values` which they are."""
Order: TypeAlias = Literal["side by side", "in turn", "as one"]
"""How a run's clients train: each from the global model, each from the weights of the one
before, or as one client that has all their shards."""


@dataclass(frozen=True)
class Describe:
    """`describe`: which clients, how many rows, what columns?

    Attributes:
        models: The study's. One that is built without a `Task` cannot follow a vetted table.
        has_weights: Whether the first model was trained elsewhere, on the table as it is.
        for_secure_sums: Whether the study asks for them, whatever the sites require.
        study: Its name, for a site's log.
        sites: Those that the study names. Any other site says nothing of its data.
        epsilon: The largest among its private settings.
    """

    data: DataSpec
    models: tuple[str, ...] = ()
    has_weights: bool = False
    for_secure_sums: bool = False
    study: str = ""
    sites: tuple[str, ...] = ()
    epsilon: float = 0.0


@dataclass(frozen=True)
class ClientInfo:
    """A client that exists in the data. `rows` leaves out the slice reserved for scaling.

    Its commonest class's share is NaN if that would tell the share of a few people.
    """

    name: str
    rows: int
    commonest_share: float


@dataclass(frozen=True)
class Description:
    """A node's data. `site` is empty for a simulated node, which can host any client.

    Attributes:
        rows: How many of the `rows_read` can be dealt.
        reserves: Whether each client sets a slice of its rows aside, for scaling or for bins.
        class_rows: Where the rarer of two classes is to be the positive one, their rows.
        rarest_class_rows: In a simulation, how many rows of its rarest class can be dealt.
        missing_codes: The usual codes that it has found, as the key `missing` would name them.
        rare_classes: Those that the cell rule keeps at a site.
        min_count: That of its policy, or the study's if that is higher.
        secure_sums: The sites with which its policy requires them.
        mask_key: The public key with which it takes part in secure sums.
        noise_mark: Under `epsilon`, a hash by which a change of the noise's secret is noticed.
        budget: The most ε that its policy allows, and the μ² that other studies have spent.
    """

    site: str
    nodes: int
    schema: Schema
    scaling: Scaling | None
    clients: tuple[ClientInfo, ...]
    rows: int
    test_rows: int
    fingerprint: str
    notes: tuple[Note, ...] = ()
    reserves: bool = False
    unseen: bool = False
    min_rows: int = 0
    class_rows: tuple[int, ...] = ()
    repeats: Repeats = field(default_factory=Repeats)
    rows_read: int = 0
    rarest_class_rows: int = 0
    missing_codes: tuple[str, ...] = ()
    rare_classes: tuple[str, ...] = ()
    has_policy: bool = False
    min_count: int = 0
    secure_sums: tuple[str, ...] = ()
    mask_key: str = ""
    noise_mark: str = ""
    budget: tuple[float, float] | None = None


@dataclass(frozen=True)
class Setup:
    """What every request after the first starts from.

    `schema` and `fingerprints` are what the nodes described, `known` the rows that the first
    model was trained on, and `cache_bytes` what a node may spend on encoded rows.
    `metrics` has each metric's name and plug-in. Under secure sums, `mask_keys` has the name and
    the public key of each party, sorted by name; a simulated client's key is empty.
    """

    data: DataSpec
    schema: Schema
    fingerprints: tuple[str, ...]
    known: tuple[TrainedRows, ...] = ()
    cache_bytes: int = 1 << 30
    metrics: tuple[tuple[str, Plugin], ...] = ()
    mask_keys: tuple[tuple[str, str], ...] = ()
    study: str = field(default="", compare=False)


@dataclass(frozen=True)
class Masking:
    """Asks one party to mask its sums. All parties of an exchange get the same new `identifier`."""

    identifier: str
    party: str


@dataclass(frozen=True)
class SumColumns:
    """`statistics`: sum the inputs over each client's reserved slice.

    Attributes:
        least: The count below which the server takes a cell to be small.
        describes: Whether to describe each client's rows too, for the report.
        summed: If set, the only numbers to sum, by their places in the reply.
        grid: If set, count the values of the `clients` on it; see `bins.py`.
    """

    setup: Setup
    counts_classes: bool = False
    masking: Masking | None = None
    describes: bool = False
    summed: tuple[int, ...] | None = None
    grid: Sequence[Array] | None = None
    clients: tuple[str, ...] = ()
    least: int = 0


@dataclass(frozen=True)
class CountCells:
    """`statistics`: count the cells of the rows that these runs will sum; see `cells.py`.

    `members` has each run's clients, each with its n. The reply has the `sums` [runs, ...] under
    their name, or from a site without masks, the inputs that it wants 'left out' [runs, inputs].
    `least` is the count below which the server takes a cell to be small. The 'span', and the
    'products' of each run's `residuals`, are those of `near_copies.py`.
    """

    setup: Setup
    runs: tuple[Run, ...]
    members: tuple[tuple[tuple[str, int], ...], ...]
    least: int
    masking: Masking | None = None
    sums: Literal["spread", "counts", "span", "products"] = "counts"
    residuals: tuple[Array, ...] = ()


@dataclass(frozen=True)
class Described:
    """One entry of the table that describes the clients. It is NaN under the cell rule."""

    client: str
    variable: str
    kind: Literal["count", "share", "mean"]
    value: float
    deviation: float = math.nan


@dataclass(frozen=True)
class ColumnSums:
    """Sums over each client's reserved slice. `cells` has all clients' counts on the grid.

    The numbers are the inputs that hold one, and last a regression's label. `sums` has:

    - 'moments' [clients, 3, numbers]: the values' count, sum, and scatter about their own mean;
    - 'counts' [clients, fields, numbers]: those of `cells.Counts`;
    - 'magnitudes' [clients, 3, numbers]: whether any is not 0, their power of ten, and decimals;
    - 'classes' [clients, classes]: the count of each, if that was asked for.
    """

    clients: tuple[str, ...]
    sums: Arrays
    cells: Array
    described: tuple[Described, ...] = ()


@dataclass(frozen=True)
class CountRows:
    """`describe`, in a simulation: how many rows of each class do a split's clients get?

    The reply is [trials, clients and then unseen ones, classes]; a regression has one class.
    """

    setup: Setup
    deal: Deal
    trials: int


@dataclass(frozen=True)
class Inspect:
    """`describe`: can these runs be dealt and trained, and what are their models like?"""

    setup: Setup
    runs: tuple[Run, ...]
    trials: int
    timed: bool = False


@dataclass(frozen=True)
class Speed:
    """How fast a model trains, and the seconds to encode all rows and to score it on them."""

    rows_per_second: float
    encoding: float
    scoring: float


@dataclass(frozen=True)
class ModelInfo:
    """One run's model.

    Attributes:
        speed: None unless it was timed.
        pretrained: Whether the learner's own first model holds values that no seed explains.
        honours: The keys that the learner acts on, or None if it does not say.
        scores_margins: Whether it is a linear two-class model that scores its normalised margins.
        wants_gram: Whether nodes keep the products of each client's rows for it.
        gives_log_odds: Whether a softmax turns its outputs into probabilities.
        factory: Where the node brings its own learner, the `module:factory` that made it.
        trainer: How a network is trained; see the key `trainer`.
        family_title: That of its learner's class.
        takes_plain_steps, sums_size: See `Learner`.
        feature_bytes: What a node needs to keep all rows encoded for it.
    """

    layout: Layout
    device: str
    notes: tuple[Note, ...] = ()
    speed: Speed | None = None
    pretrained: bool = False
    honours: tuple[str, ...] | None = None
    scores_margins: bool = False
    wants_gram: bool = False
    trainer: str = ""
    gives_log_odds: bool = False
    factory: str = ""
    takes_plain_steps: bool = True
    family_title: str = ""
    feature_bytes: int = 0
    sums_size: int = 0


@dataclass(frozen=True)
class Initialise:
    """`describe`: make these runs' first models, [runs, parameters]."""

    setup: Setup
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Assignments:
    """What each client is to do in each run. Every array is [assignments], sorted by run.

    It is the ragged form of [runs, clients], as the runs of a stack differ in K.

    Attributes:
        run, client: Positions in the request's `runs` and `names`.
        rows: The client's n; 0 for an unseen client.
        shards: Into how many shards its rows are cut; under `steps`, into how many rounds.
        shard: The one to train on now, or -1.
        seen: How many it has trained on before this round.
    """

    run: Array
    client: Array
    rows: Array
    weight: Array
    shards: Array
    shard: Array
    seen: Array

    @property
    def trains(self) -> Array:
        """Marks the clients that have a shard in this round."""
        return self.shard >= 0

    @property
    def is_unseen(self) -> Array:
        """Marks the clients that only evaluate."""
        return self.rows == 0

    def take(self, index: Array | slice) -> "Assignments":
        """Select some assignments."""
        return Assignments(*(column[index] for column in vars(self).values()))

    def of_run(self, run: int) -> slice:
        """Return where one run's assignments lie."""
        return slice(int(self.run.searchsorted(run)), int(self.run.searchsorted(run + 1)))


@dataclass(frozen=True)
class RoundRequest:
    """`train` and `evaluate`: train each assignment's shard, and score the runs marked `scored`.

    Attributes:
        models: [runs, parameters], after the round before this one.
        received: For each run, what its algorithm broadcasts.
        states: For each assignment, its client's state; or nothing if no client has one.
        each_model: Whether the reply has every client's model beside their sum.
        carried: [runs, parameters]: where clients that train in turn have got to on other nodes.
        bin_targets: For each run, how each metric's bins are merged; or nothing if none are.
        has_small_class: For each masked run, whether a set to be scored has too few people of a
            class; None until they have been counted.
        buffers_only: As `statistics`: only estimate the buffers anew, on the rows seen so far.
    """

    setup: Setup
    round: int
    runs: tuple[Run, ...]
    models: Array
    names: tuple[str, ...]
    assignments: Assignments
    scored: Array
    received: tuple[Arrays, ...]
    states: tuple[Arrays, ...] = ()
    order: Order = "side by side"
    each_model: bool = False
    carried: Array | None = None
    bin_targets: tuple[Arrays, ...] = ()
    has_small_class: tuple[bool | None, ...] = ()
    buffers_only: bool = False
    masking: Masking | None = None

    def part(self, index: Array) -> "tuple[RoundRequest, Array]":
        """Return the request for some of the assignments, and which of the runs it has."""
        assignments = self.assignments.take(index)
        runs, renumbered = np.unique(assignments.run, return_inverse=True)
        part = replace(
            self,
            runs=tuple(self.runs[number] for number in runs),
            models=self.models[runs],
            assignments=replace(assignments, run=renumbered),
            scored=self.scored[runs],
            received=tuple(self.received[number] for number in runs),
            states=tuple(self.states[at] for at in index) if self.states else (),
            bin_targets=tuple(self.bin_targets[at] for at in runs) if self.bin_targets else (),
            has_small_class=tuple(self.has_small_class[at] for at in runs if self.has_small_class),
            carried=None if self.carried is None else self.carried[runs],
        )
        return part, runs


@dataclass
class RoundReply:
    """What a request came to. A client whose model is not finite is in no sum.

    Attributes:
        models: [runs, parameters], float64: the weighted sums of the trained models, if any.
        sent: For each run, the weighted sums of what its clients' `Update`s send.
        evidence: For each run, other weighted sums over its clients, such as what it `wanted`.
        totals: For each run that was scored, the totals of each set of rows.
        scores: Each assignment's own, on the sets in `BY_CLIENT`.
        values: Other arrays [assignments, ...] by name, such as 'receipt'.
        states: For each assignment, its client's next state; or nothing if no client has one.
        carried: [runs, parameters]: the last model of clients that trained in turn.
    """

    sent: Sequence[Arrays]
    evidence: Sequence[Arrays]
    totals: Sequence[TotalsBySet]
    scores: ScoresBySet = field(default_factory=dict)
    values: Arrays = field(default_factory=dict)
    models: Array | None = None
    states: Sequence[Arrays] = ()
    carried: Array | None = None
    notes: tuple[Note, ...] = ()

    @classmethod
    def empty(cls, request: RoundRequest) -> "RoundReply":
        """Return a reply to which nothing has been added."""
        runs = request.runs
        return cls([{} for _ in runs], [{} for _ in runs], [{} for _ in runs])

    def scores_of(self, rows: RowSet, assignments: int) -> ClientScores:
        """Return the scores on a set of rows, making them first if need be."""
        if rows not in self.scores:
            self.scores[rows] = ClientScores(np.zeros(assignments))
        return self.scores[rows]

    def slot(self, name: str, shape: tuple[int, ...], fill: float | np.generic = 0.0) -> Array:
        """Return the array of `values` under a name, making it first if need be."""
        if name not in self.values:
            self.values[name] = np.full(shape, fill)
        return self.values[name]


@dataclass(frozen=True)
class Shape:
    """Stands for an array whose values are masked."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class MaskedReply:
    """A reply under secure sums.

    Attributes:
        outline: The sums that are masked, each as its `Shape`.
        words: Their values, one after another, as `fixed_point.py` writes them, plus the masks.
        by_site: The rest of a round's reply, which is not masked.
    """

    outline: Any
    words: Array
    by_site: RoundReply | None = None


@dataclass(frozen=True)
class MaskIsUsed:
    """A party has masked other values under this identifier. Everyone needs a new one."""


@dataclass(frozen=True)
class Failure:
    """What a node sends in place of a reply. Asking again would only repeat it.

    Attributes:
        may_quote_cells: Whether the reason might, so that a site's policy keeps it back.
        kept_back: Such a reason, for the site's log. It is never sent.
    """

    reason: str
    is_bad_input: bool
    may_quote_cells: bool = False
    kept_back: str = ""


Summing: TypeAlias = SumColumns | CountCells | RoundRequest
"""The requests whose replies can be masked."""
Request: TypeAlias = Describe | CountRows | Inspect | Initialise | Summing


def receipt(positions: Array) -> tuple[int, int]:
    """Return the count and a digest of the positions, among a client's own rows, of a shard."""
    digest = blake2b(positions.astype("<i8", copy=False).tobytes(), digest_size=7).digest()
    return len(positions), int.from_bytes(digest)
