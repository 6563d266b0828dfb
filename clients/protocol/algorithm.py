"""What clients and server do around the local training. As it stands, that is plain averaging.

Arrays that match the model cover its trained parameters. Buffers, such as normalisation
statistics, are averaged whatever the algorithm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError
from clients.protocol.job import Job
from clients.protocol.model import Layout, Task

BYTES_PER_VALUE = 4
HOOKS = (
    "init",
    "select",
    "broadcast",
    "prepare",
    "finish",
    "update",
    "personalise",
    "stays",
    "bytes_down",
)


@dataclass(frozen=True)
class Update:
    """What a client's job comes to.

    Attributes:
        model: [trained parameters], for the server to average; or None to be left out of the mean.
        send: Reaches the server as `Round.means`, weighted as the models are.
        state: Comes back as `Job.state` at this client's next visit.
        scale: What the step from `Job.start` to `model` is multiplied by, after the keys `clip` and
            `update-noise` have acted on it.
        size: The bytes of all that the client sends, if it would encode that. By default each
            number counts as its type says, and at most 4 bytes.
    """

    model: Array | None
    send: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)
    scale: float = 1.0
    size: int | None = None


def bytes_of(arrays: Arrays) -> int:
    """Count arrays by their type. A federation would send NumPy's 64 bits as 32."""
    return sum(np.size(a) * min(np.asarray(a).itemsize, BYTES_PER_VALUE) for a in arrays.values())


@dataclass(frozen=True)
class Round:
    """What one round of one run has brought.

    Attributes:
        number: Counted from 1.
        model: [trained parameters], what the clients started from.
        mean: [trained parameters], the weighted mean of the models that they sent; `model` if
            none sent one.
        weights: [clients], summing to 1, in the order of the clients' names.
        models: [clients, trained parameters] if the algorithm `needs_models`, and otherwise None.
            It leaves out clients that sent none, and `weights` then does too.
        buffers: The mean of the clients' buffers.
        means: The weighted mean of each array that the clients sent.
        share: The part of all clients' weight that took part.
        rows: How many training rows those clients have.
        rounds: How many rounds the run has.
        names: All K clients, sorted. Elsewhere a client is its position here.
        clients: [clients], the position of each client in `weights`.
        sent: If the algorithm `needs_sent`, each client's `Update.send` under its position.
    """

    number: int
    model: Array
    mean: Array
    weights: Array
    models: Array | None
    buffers: Array
    means: Arrays = field(default_factory=dict)
    share: float = 1.0
    layout: Layout = field(default_factory=lambda: Layout(0))
    rows: int = 0
    task: Task = field(default_factory=lambda: Task((), 0))
    rounds: int = 0
    names: tuple[str, ...] = ()
    clients: Array = field(default_factory=lambda: np.zeros(0, int))
    sent: dict[int, Arrays] = field(default_factory=dict)
    _recorded: dict[str, float] = field(default_factory=dict, repr=False)
    _new_rng: Callable[[], np.random.Generator] = field(default=np.random.default_rng, repr=False)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The server's random numbers in this round. They follow from the key `seed`."""
        return self._new_rng()

    def record(self, **numbers: float) -> None:
        """Put numbers into this round's row of rounds.csv, each as `strategy_<name>`."""
        for name, number in numbers.items():
            if np.size(number) != 1 or np.asarray(number).dtype.kind not in "biuf":
                raise InputError(f"round.record got {name}={number!r}. Give one number.")
            self._recorded[f"strategy_{name}"] = float(np.ravel(number)[0])


@dataclass(frozen=True)
class Draw:
    """The clients to pick from. A client is its position in `names`.

    Attributes:
        number: The round, counted from 1.
        names: All K clients, sorted.
        rows: [K], their numbers of training rows.
        drawn: The clients that FedGen would pick by itself, at random.
        rng: Follows from the key `seed`, the trial and the round.
    """

    number: int
    names: tuple[str, ...]
    rows: Array
    drawn: Array
    rng: np.random.Generator


class Algorithm:
    """A federated method. Override any hook; a dataclass offers its fields as keys.

    Server and clients have instances of their own, so an algorithm keeps nothing on `self`. What
    it must remember goes into the server's state or a client's, and both are checkpointed.

    Attributes:
        needs_models: The server wants each client's model, and not only their mean.
        needs_sent: The server wants to know which client sent what, and not only the means.
        trains: If False, no learner runs: `finish` reads the rows, and sends sums.
        sends_model: If this is False too, jobs share one read-only model, `Update.model` must be
            None, and `Round.mean` is the global model. That saves copying a large one.
        all_rows: A job has all of its client's training rows in every round, in place of a shard.
        in_turn: Clients train one after another, each from the weights of the one before.
            `Round.mean` then has the last one's weights, and the mean of their intercepts.
        assumes_plain_steps: It relies on `Job.effective_steps`, which holds for SGD alone.
        memoryless: The next model follows from this round's local models alone. Some certificates
            need that. A subclass that overrides a hook must declare it again.
        keeps_privacy: It reaches the rows only through the local steps, so `epsilon` can be used.
            A subclass that overrides `prepare`, `finish`, `personalise` or `stays` must declare it
            again.
        stores: The entries of the server's last state that are saved with the model. Not a public
            interface.
        fewest_rounds: How many rounds it needs, to which a smaller R is raised. Nor is this public.
        is_opaque: Its state is a Python object, which no checkpoint holds. Nor is this public.
    """

    needs_models: bool = False
    needs_sent: bool = False
    trains: bool = True
    sends_model: bool = True
    all_rows: bool = False
    in_turn: bool = False
    assumes_plain_steps: bool = False
    memoryless: bool = True
    keeps_privacy: bool = True
    stores: tuple[str, ...] = ()
    fewest_rounds: int = 1
    is_opaque: bool = False

    def stays(self, layout: Layout) -> Array:
        """Mark the entries of a flat model that each client keeps for itself, [layout.size].

        They are never sent, so the global model keeps its first values there. A client's own model
        is the global one with those entries.
        """
        return np.zeros(layout.size, bool)

    def init(self, model: Array) -> Arrays:
        """Server: return the server's state before the first round."""
        return {}

    def select(self, state: Arrays, draw: Draw) -> Sequence[int] | Array:
        """Server: return the clients that train in this round. It needs `schedule=epochs`.

        It may be asked more than once in a round, so it leaves the state as it is.
        """
        return draw.drawn

    def broadcast(self, state: Arrays) -> Arrays:
        """Server: return the arrays to send with the model."""
        return {}

    def prepare(self, job: Job) -> None:
        """Client, before training: change the job in place."""

    def finish(self, job: Job, trained: Array) -> Update:
        """Client, after training: return what to send, and what to remember."""
        return Update(trained)

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        """Server: return the next model and the next state."""
        return round.mean, state

    def bytes_down(self, state: Arrays, round: Round) -> float | None:
        """Server, before `update`: return the bytes that a client got in this round, on average.

        With None they are those of the model and of the arrays from `broadcast`.
        """
        return None

    def personalise(self, job: Job, train: Callable[[Job], Array]) -> Array | None:
        """Client, before scoring: return its own model, which is scored beside the global one.

        The job has the global model and the rows that the client has trained on so far. An unseen
        client's has half of its rows, and the other half is scored. `train` runs a job.
        The result has the trained parameters, or is a whole flat model.
        """
        return None
