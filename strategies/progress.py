"""What runs have come to. It is plain data, so that a checkpoint is just this."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from clients.protocol.arrays import Array, Arrays
from clients.protocol.messages import Sums


@dataclass
class RunProgress:
    """What one run has come to.

    Attributes:
        server_state: The algorithm's own.
        client_states: What the algorithm remembers about each client, by name.
        history: A row of figures for each evaluated round.
        visits: How often each client has trained; None where the plan says that.
        recorded: What the algorithm has recorded in the latest round.
        sums, by_client: The last model's measurements. The unseen clients follow those that train.
        given: What the server has worked out for the measurements, by their names.
        tallies: What the study adds up over the rounds.
        kept_models: Those of the plan's `kept_rounds`, each under its round as text.
        local_steps: How many the first client has taken.
        sends_more: Whether a client has sent, or kept, anything but its model, or held that back.
        lost: The dropped clients that its latest evaluation lacks.
        failure: Where the run diverged, if it did.
        given_up: Whether its study has no more use for it.
    """

    server_state: Arrays
    client_states: dict[str, Arrays] = field(default_factory=dict)
    history: tuple[dict[str, float], ...] = ()
    visits: Array | None = None
    recorded: dict[str, float] = field(default_factory=dict)
    sums: Sums = field(default_factory=dict)
    by_client: Sums = field(default_factory=dict)
    given: Sums = field(default_factory=dict)
    tallies: Arrays = field(default_factory=dict)
    kept_models: Arrays = field(default_factory=dict)
    bytes_sent: int = 0
    local_steps: int = 0
    sends_more: bool = False
    lost: tuple[str, ...] = ()
    failure: str = ""
    given_up: bool = False

    @property
    def is_stopped(self) -> bool:
        """Whether the run ended before its last round."""
        return bool(self.failure) or self.given_up


@dataclass
class StackProgress:
    """A stack after `exchanges` rounds of messages: `models` is [runs, parameters], float32."""

    models: Array
    runs: Sequence[RunProgress]
    exchanges: int = 0
    dropped: tuple[str, ...] = ()
