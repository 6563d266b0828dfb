"""Which rows each job gets. No row is read yet, and jobs are columns of arrays."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from clients.data.split import row_sets
from clients.data.split.pool import Groups
from clients.protocol.arrays import Array
from clients.protocol.messages import Assignments, RoundRequest, receipt
from clients.protocol.run import Run
from clients.protocol.seeds import batch_seed
from clients.workspace import Workspace

Key = TypeVar("Key", bound=Hashable)


class Cut(NamedTuple):
    """A shard as positions among its client's training rows; see `Job` for the steps.

    `groups` has the size of each of its groups, if there are any.
    """

    positions: Array
    receipt: tuple[int, int] = (0, 0)
    steps: list[Array] | None = None
    first_step: int = 0
    groups: Array | None = None


class Client(NamedTuple):
    """A client in one trial.

    Attributes:
        run: One of the runs in which it has these rows.
        rows: All its training rows, in the table.
        units: What is dealt and cut: the rows, or under `group-column` the first of each group.
    """

    name: str
    run: Run
    rows: Array
    units: Array

    def seed(self, round_: int) -> int:
        """Return its jobs' seed. Under `steps`, randomness follows the step and not the round."""
        return batch_seed(self.run, self.name, 0 if self.run.training.steps else round_)


class Visit(NamedTuple):
    """One job, with its place among the request's assignments and its run's number."""

    assignment: int
    run: int
    weight: float
    client: Client
    cut: Cut

    @property
    def shard_rows(self) -> Array:
        """Where the shard's rows are in the table."""
        return self.client.rows[self.cut.positions]


@dataclass(frozen=True)
class Visits:
    """Many jobs, in the order of their clients, and with equal shards together.

    Each array is [jobs]. `client` and `cut` are positions in `clients` and `cuts`, which the runs
    of a sweep share.
    """

    assignment: Array
    run: Array
    weight: Array
    client: Array
    cut: Array
    clients: list[Client]
    cuts: list[Cut]

    def __len__(self) -> int:
        return len(self.run)

    def __iter__(self) -> Iterator[Visit]:
        columns = (column.tolist() for column in self._columns)
        for assignment, run, weight, client, cut in zip(*columns, strict=True):
            yield Visit(assignment, run, weight, self.clients[client], self.cuts[cut])

    def take(self, index: Array | slice) -> "Visits":
        """Select some jobs."""
        assignment, run, weight, client, cut = (column[index] for column in self._columns)
        return Visits(assignment, run, weight, client, cut, self.clients, self.cuts)

    @property
    def _columns(self) -> tuple[Array, ...]:
        return self.assignment, self.run, self.weight, self.client, self.cut


def cut_shards(workspace: Workspace, request: RoundRequest, index: Array) -> Visits:
    """Cut the shards of these assignments, whose runs have one table and one schedule."""
    given = request.assignments.take(index)
    clients, client = _clients(workspace, request, given)
    run = request.runs[given.run[0]]
    groups = workspace.dealt(run).rows.groups
    # Clients of one size share a cut, unless it follows from their own batches or groups.
    whose = client if run.training.steps or groups else np.zeros_like(client)
    kinds, cut = _numbered(_rows_of(whose, given.rows, given.shard, given.shards))
    cuts = []
    for own, *place in kinds:
        one = _cut(clients[own], *place)
        workspace.site.check_shard(len(one.positions))
        cuts.append(_of_groups(one, groups, clients[own].units) if groups else one)
    visits = Visits(index, given.run, given.weight, client, cut, clients, cuts)
    return visits.take(np.lexsort((cut, client, given.client)))


def _clients(
    workspace: Workspace, request: RoundRequest, given: Assignments
) -> tuple[list[Client], Array]:
    """Return the distinct clients, and which of them each assignment has."""
    numbers, run_of = np.unique(given.run, return_inverse=True)
    runs = [request.runs[number] for number in numbers.tolist()]
    _, deal_of = _numbered((run.deal, run.trial) for run in runs)
    deals = {
        deal: (run, workspace.dealt(run))
        for deal, run in dict(zip(deal_of.tolist(), runs, strict=True)).items()
    }
    asked, position = _numbered(_rows_of(deal_of[run_of], given.client, given.rows))
    # Deals that differ, as in K, often give a client the same rows.
    known: dict[object, int] = {}
    clients: list[Client] = []
    found = []
    for deal, client, n in asked:
        (run, dealt), name = deals[deal], request.names[client]
        units = dealt.rows_of(name, n).train
        found.append(known.setdefault((run.trial, client, units.tobytes()), len(known)))
        if found[-1] == len(clients):
            clients.append(Client(name, run, dealt.rows.members(units), units))
    return clients, np.array(found)[position]


def _cut(client: Client, *place: int) -> Cut:
    """`place` is the client's n, the shard's number, and the number of shards."""
    if client.run.training.steps:
        positions, steps, first = row_sets.step_positions(client.run, client.name, *place)
        return Cut(positions, receipt(positions), steps, first)
    positions = row_sets.shard_positions(*place)
    return Cut(positions, receipt(positions))


def _of_groups(cut: Cut, groups: Groups, units: Array) -> Cut:
    """Turn a cut of groups into one of their rows. The receipt stays that of the groups."""
    sizes = groups.sizes(units)
    edges = np.cumsum([0, *sizes])
    first, last = cut.positions[[0, -1]]
    positions = np.arange(edges[first], edges[last + 1])
    return cut._replace(positions=positions, groups=sizes[first : last + 1])


def _rows_of(*columns: Array) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _numbered(keys: Iterable[Key]) -> tuple[list[Key], Array]:
    """Return the distinct keys in the order of their first use, and the position of each use."""
    numbers: dict[Key, int] = {}
    positions = [numbers.setdefault(key, len(numbers)) for key in keys]
    return list(numbers), np.array(positions)
