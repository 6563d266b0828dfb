"""A round's transport: which assignments go to which node, and the sum of what comes back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from flwr.app import Message

from clients.protocol import wire
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError, RunError
from clients.protocol.messages import (
    JOB,
    MODEL,
    NO_SHARD,
    Assignments,
    Masking,
    MaskIsUsed,
    Reply,
    RoundRequest,
    Setup,
)
from clients.protocol.run import Measurement, Run
from strategies import secure_sums
from strategies.audit import audit
from strategies.federation import Federation

Exchange: TypeAlias = Callable[[Sequence[Message]], list[Message]]

_MOST_REPEATS = 3
MOST_CLIENTS = 20_000
"""A simulation asks so many clients at a time, which bounds the memory of an evaluation."""


@dataclass(frozen=True)
class _Destination:
    """A node, and the positions of the assignments that it gets, as `party` to any secure sums.

    The destinations of one `turn` are asked at once.
    """

    site: str
    node: int
    assignments: Array
    party: str = ""
    turn: int = 0


def balance(loads: Array, nodes: int) -> Array:
    """Return a node for each piece of work: the largest first, each to the node with the least."""
    totals, node_of = [0.0] * nodes, np.zeros(len(loads), int)
    for piece in np.argsort(-loads, kind="stable").tolist():
        node_of[piece] = node = totals.index(min(totals))
        totals[node] += loads[piece]
    return node_of


class Delivery:
    """Splits a request among the nodes, audits their replies, and joins them into one.

    All nodes are asked at once, unless real sites train in turn, or the clients are very many.
    """

    def __init__(self, request: RoundRequest, federation: Federation, skipped: Array) -> None:
        """`skipped` marks the assignments whose clients are not to be measured."""
        self.request, self._federation, self._reply = request, federation, Reply.empty(request)
        clients = request.assignments
        is_asked = clients.trains | ~skipped & request.scored[clients.run]
        self._waiting = self._destinations(np.flatnonzero(is_asked))
        at_sites = not federation.data_summary.simulated
        self._one_by_one = request.order == "in turn" and clients.trains.any() and at_sites
        self._sent: dict[str, tuple[_Destination, RoundRequest, Array]] = {}

    def _destinations(self, index: Array) -> list[_Destination]:
        federation, request = self._federation, self.request
        run, client = request.assignments.run[index], request.assignments.client[index]
        parties = dict(request.setup.mask_keys)
        if not federation.data_summary.simulated:
            site_of = federation.data_summary.site_of
            sites = np.array([site_of[name].site for name in request.names])[client]
            in_order = dict.fromkeys(sites[np.argsort(client)].tolist())
            return [
                _Destination(s, federation.node_of(s), index[sites == s], s if s in parties else "")
                for s in in_order
            ]
        if not request.round:  # one node has all rows, and a simulation hides none of these sums
            return [_Destination("", federation.node_of(""), index)]
        nodes = federation.simulated_nodes()
        if parties:  # each client masks its own sums, as a site would
            return [
                _Destination("", nodes[at % len(nodes)], index[client == at], request.names[at])
                for at in np.unique(client)
            ]
        # The runs of a trial share shards, so they stay together if that keeps all nodes busy.
        key = np.array([one.trial for one in request.runs])[run]
        trials = len(np.unique(key))
        if trials % len(nodes) and trials < 4 * len(nodes):
            key = client if request.order == "side by side" else run
        piece = np.unique(key, return_inverse=True)[1]
        rows = np.bincount(piece, request.assignments.rows[index] + 1)
        share = balance(rows, len(nodes))[piece]
        turn = np.unique(client, return_inverse=True)[1] // MOST_CLIENTS
        if request.order != "side by side":  # such clients must train in one message
            turn[request.assignments.trains[index]] = 0
        places = turn * len(nodes) + share
        return [
            _Destination("", nodes[at % len(nodes)], index[places == at], turn=at // len(nodes))
            for at in np.unique(places)
        ]

    def messages(self) -> list[Message]:
        """Return the messages that can be sent now."""
        count = sum(one.turn == self._waiting[0].turn for one in self._waiting)
        count = 1 if self._one_by_one else count
        now, self._waiting = self._waiting[:count], self._waiting[count:]
        request, messages = self.request, []
        if self._one_by_one:
            moved = [sums.get(MODEL, {}).get("moved", 0) for sums in self._reply.sums]
            carried = [model + own for model, own in zip(request.models, moved, strict=True)]
            request = replace(request, carried=np.array(carried, np.float32))
        identifier = secure_sums.new_identifier()
        for index, destination in enumerate(now):
            part, runs = request.part(destination.assignments)
            if destination.party:
                part = replace(part, masking=Masking(identifier, destination.party))
            tag = f"{request.round}.{index}"
            self._sent[tag] = destination, part, runs
            messages.append(self._federation.message(destination.node, part, tag))
        return messages

    def collect(self, replies: Iterable[Message], exchange: Exchange) -> Reply:
        """Add up the replies in the order of the messages. `exchange` asks any further sites."""
        repeats, assignments = 0, len(self.request.assignments.run)
        while self._sent:
            sent, self._sent = self._sent, {}
            by_tag = {reply.metadata.group_id: reply for reply in replies}
            answers = {tag: wire.from_content(by_tag.pop(tag).content) for tag in sent}
            if any(isinstance(answer, MaskIsUsed) for answer in answers.values()):
                if (repeats := repeats + 1) > _MOST_REPEATS:
                    raise RunError("A site keeps refusing new masks. Check its records' folder.")
                self._waiting, sent = [destination for destination, _, _ in sent.values()], {}
            masked = [tag for tag, (_, part, _) in sent.items() if part.masking]
            total = secure_sums.total([answers[tag] for tag in masked]) if masked else ()
            for tag, (destination, part, runs) in sent.items():
                answer = answers.pop(tag)
                if part.masking:
                    answer = replace(answer.plain, sums=total)
                reply = audit(part, answer, destination.site)
                if part.masking and tag != masked[0]:  # the total counts once
                    reply.sums = ()
                self._reply.add(reply, runs, destination.assignments, assignments)
            if self._waiting:
                replies = exchange(self.messages())
        return self._reply


def ask_before_training(
    federation: Federation,
    setup: Setup,
    measurement: Measurement,
    members: Sequence[tuple[Run, Mapping[str, int]]],
    given: Sequence[Arrays] = (),
) -> list[Arrays]:
    """Make a measurement of one set in round 0, for runs and their clients, each with its n.

    Return each run's total; or if the measurement is by client, its arrays [clients, ...].
    """
    runs = tuple(replace(run, measurements=(measurement,)) for run, _ in members)
    entries = [(at, name, n) for at, (_, own) in enumerate(members) for name, n in own.items()]
    run, clients, rows = map(np.array, zip(*entries, strict=True))
    names, client = np.unique(clients, return_inverse=True)
    one = np.ones_like(run)
    request = RoundRequest(
        setup=setup,
        round=0,
        runs=runs,
        models=np.zeros((len(runs), 0), np.float32),
        names=tuple(names.tolist()),
        assignments=Assignments(run, client, rows, one.astype(float), one, NO_SHARD * one, one),
        scored=np.ones(len(runs), bool),
        received=({},) * len(runs),
        given=tuple({measurement.name: own} for own in given or [{}] * len(runs)),
    )
    delivery = Delivery(request, federation, skipped=np.zeros(len(run), bool))
    reply = delivery.collect(federation.exchange(delivery.messages()), federation.exchange)
    if overflowed(reply):
        raise InputError("A column's values are too large for secure sums. Give it a larger unit.")
    key = measurement.key(*measurement.sets)
    if measurement.rows:
        return [sums[key] for sums in reply.sums]
    return [reply.of_clients(key, request.assignments.of_run(at)) for at in range(len(runs))]


def overflowed(reply: Reply, assignments: slice = slice(None)) -> bool:
    """Whether some client's sums could not be masked. Its run's total then means nothing."""
    marks = reply.by_client.get(JOB, {}).get("overflowed")
    return marks is not None and bool(marks[assignments].any())
