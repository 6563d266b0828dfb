"""The requests that a node answers, and its replies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, Literal, TypeAlias

import numpy as np

from clients.protocol.arrays import Array, Arrays, add_to
from clients.protocol.data import DataSpec, Repeats, Scaling, Schema
from clients.protocol.errors import Note
from clients.protocol.model import Layout
from clients.protocol.run import Measurement, Run, TrainedRows

CACHE_SHARE = 0.65
"""The share of the key `memory` that nodes may spend on encoded rows."""

NO_SHARD = -1
"""The `Assignments.shard` of a client that does not train in this round."""

Sums: TypeAlias = dict[str, Arrays]
"""Groups of named arrays. A measurement's group is under `Measurement.key`."""

# The groups of a reply that come from training, and the sizes of the sets that were scored.
MODEL, SENT, NOISE, JOB, ROWS = "model", "sent", "noise", "job", "rows"
Order: TypeAlias = Literal["side by side", "in turn", "as one"]
"""How a run's clients train: each from the global model, each from the weights of the one
before, or as one client that has all their shards."""


@dataclass(frozen=True)
class Describe:
    """Asks a node about its data: which clients, how many rows, what columns?

    Attributes:
        models: The study's. One that is built without a `Task` cannot follow a vetted table.
        has_weights: Whether the first model was trained elsewhere, on the table as it is.
        for_secure_sums: Whether the study asks for them, whatever the sites require.
        study: Its name, for a site's log.
        sites: Those that the study names. Any other site says nothing of its data.
        epsilon: The largest among its private settings.
        measurements: Those that the user has named, so that a site can refuse one at the start.
    """

    data: DataSpec
    models: tuple[str, ...] = ()
    has_weights: bool = False
    for_secure_sums: bool = False
    study: str = ""
    sites: tuple[str, ...] = ()
    epsilon: float = 0.0
    measurements: tuple[Measurement, ...] = ()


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
        grouped_rows: What the `rows_read` come to if each group counts once.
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
    grouped_rows: int = 0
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
    Under secure sums, `mask_keys` has the name and the public key
    of each party, sorted by name; a simulated client's key is empty. `rows_per_group` is the mean
    over all clients.
    """

    data: DataSpec
    schema: Schema
    fingerprints: tuple[str, ...]
    known: tuple[TrainedRows, ...] = ()
    cache_bytes: int = 1 << 30
    mask_keys: tuple[tuple[str, str], ...] = ()
    study: str = field(default="", compare=False)
    rows_per_group: float = 1.0


@dataclass(frozen=True)
class Masking:
    """Asks one party to mask its sums. All parties of an exchange get the same new `identifier`."""

    identifier: str
    party: str


@dataclass(frozen=True)
class Inspect:
    """Asks a node about runs before they train.

    The reply is a `ModelInfo` for each run, with its speed if the request `asks` for that. The
    'first models' come as one array, [runs, parameters].
    """

    setup: Setup
    runs: tuple[Run, ...]
    asks: Literal["facts", "speed", "first models"]
    trials: int = 1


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
        takes_plain_steps, sums_size, copies_that_fit: See `Learner`.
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
    copies_that_fit: int = 1


@dataclass(frozen=True)
class Assignments:
    """What each client is to do in each run. Every array is [assignments], sorted by run.

    It is the ragged form of [runs, clients], as the runs of a stack differ in K.

    Attributes:
        run, client: Positions in the request's `runs` and `names`.
        rows: The client's n; 0 for an unseen client.
        shards: Into how many shards its rows are cut; under `steps`, into how many rounds.
        shard: The one to train on now, or `NO_SHARD`.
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
        return self.shard != NO_SHARD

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
    """Asks a node to train each assignment's shard, and to measure the runs marked `scored`.

    Attributes:
        round: Counted from 1. Round 0 measures rows before there is a model.
        models: [runs, parameters], after the round before this one.
        received: For each run, what its algorithm broadcasts.
        states: For each assignment, its client's state; or nothing if no client has one.
        each_model: Whether the reply has every client's model beside their sum.
        carried: [runs, parameters]: where clients that train in turn have got to on other nodes.
        given: For each run, what the server has worked out for its measurements, by their names.
    """

    setup: Setup
    round: int
    runs: tuple[Run, ...]
    models: Array
    names: tuple[str, ...]
    assignments: Assignments
    scored: Array
    received: tuple[Arrays, ...]
    given: tuple[Sums, ...]
    states: tuple[Arrays, ...] = ()
    order: Order = "side by side"
    each_model: bool = False
    carried: Array | None = None
    masking: Masking | None = None

    def part(self, index: Array) -> "tuple[RoundRequest, Array]":
        """Return the request for some of the assignments, and which of the runs it has."""
        assignments = self.assignments.take(index)
        runs, renumbered = np.unique(assignments.run, return_inverse=True)
        clients, client = np.unique(assignments.client, return_inverse=True)
        part = replace(
            self,
            names=tuple(self.names[number] for number in clients.tolist()),
            runs=tuple(self.runs[number] for number in runs),
            models=self.models if len(runs) == len(self.runs) else self.models[runs],
            assignments=replace(assignments, run=renumbered, client=client),
            scored=self.scored[runs],
            received=tuple(self.received[number] for number in runs),
            states=tuple(self.states[at] for at in index) if self.states else (),
            given=tuple(self.given[number] for number in runs),
            carried=None if self.carried is None else self.carried[runs],
        )
        return part, runs


@dataclass
class Reply:
    """The answer to a `RoundRequest`. A client whose model is not finite is in no sum.

    Attributes:
        sums: For each run, weighted sums over its clients. Nothing looks inside to add or mask.
        by_client: Arrays [assignments, ...]. A client that has no value there has NaN or 0.
        states: For each assignment, its client's next state; or nothing if no client has one.
        sent: Likewise what its client sent, where the algorithm `needs_sent`.
        models: Likewise its trained model, under `MODEL`, where the request wants `each_model`.
    """

    sums: Sequence[Sums]
    by_client: Sums = field(default_factory=dict)
    states: Sequence[Arrays] = ()
    notes: tuple[Note, ...] = ()
    sent: Sequence[Arrays] = ()
    models: Sequence[Arrays] = ()

    @classmethod
    def empty(cls, request: RoundRequest) -> "Reply":
        """Return a reply to which nothing has been added."""
        return cls([{} for _ in request.runs])

    def enter(self, group: str, arrays: Arrays, places: Any, assignments: int) -> None:
        """Enter some clients' arrays at their `places` among so many assignments."""
        whole = self.by_client.setdefault(group, {})
        for name, values in arrays.items():
            if name not in whole:
                blank = np.nan if values.dtype.kind == "f" else 0
                whole[name] = np.full((assignments, *values.shape[1:]), blank, values.dtype)
            whole[name][places] = values

    def of_clients(self, group: str, places: slice) -> Arrays:
        """Return a copy of some assignments' arrays in a group of `by_client`."""
        return {name: array[places].copy() for name, array in self.by_client[group].items()}

    def add(self, part: "Reply", runs: Array, places: Array, assignments: int) -> None:
        """Add the reply to a part of the request, which has these runs and assignments."""
        self.notes += part.notes
        for number, sums in zip(runs, part.sums, strict=False):
            for group, arrays in sums.items():
                if group in self.sums[number]:
                    add_to(self.sums[number][group], arrays)
                else:  # most runs are at one node, so nothing need be copied
                    self.sums[number][group] = dict(arrays)
        for group, arrays in part.by_client.items():
            self.enter(group, arrays, places, assignments)
        for name in ("states", "sent", "models"):
            entries = zip(places, getattr(part, name), strict=False)
            setattr(self, name, with_entries(getattr(self, name), entries, assignments))


def with_entries(
    by_assignment: Sequence[Arrays], entries: Iterable[tuple[int, Arrays]], assignments: int
) -> Sequence[Arrays]:
    """Add arrays at their places in a list of so many assignments, which is made on first use."""
    for place, arrays in entries:
        if arrays:
            by_assignment = by_assignment or [{} for _ in range(assignments)]
            by_assignment[place].update(arrays)
    return by_assignment


@dataclass(frozen=True)
class Shape:
    """Stands for an array whose values are masked."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class MaskedReply:
    """A reply under secure sums.

    Attributes:
        outline: `Reply.sums`, with each array as its `Shape`.
        words: Their values, one after another, as `fixed_point.py` writes them, plus the masks.
        plain: The little of the reply that is not masked.
    """

    outline: tuple[Any, ...]
    words: Array
    plain: Reply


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


Request: TypeAlias = Describe | Inspect | RoundRequest


def receipt(positions: Array) -> tuple[int, int]:
    """Return the count and a digest of the positions, among a client's own rows, of a shard."""
    digest = blake2b(positions.astype("<i8", copy=False).tobytes(), digest_size=7).digest()
    return len(positions), int.from_bytes(digest)
