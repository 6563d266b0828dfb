"""A round's transport: which assignments go to which node, and the sum of what comes back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import Message

from clients.protocol import wire
from clients.protocol.arrays import Array, add_to
from clients.protocol.errors import RunError
from clients.protocol.messages import Masking, MaskIsUsed, RoundReply, RoundRequest
from clients.protocol.scores import Totals
from strategies import relay, secure_sums
from strategies.audit import audit
from strategies.federation import Federation
from strategies.stack import Stack

_MOST_REPEATS = 3


@dataclass(frozen=True)
class _Destination:
    """A node, and the positions of the assignments that it gets, as `party` to any secure sums."""

    site: str
    node: int
    assignments: Array
    party: str = ""


def balance(loads: Array, nodes: int) -> Array:
    """Return a node for each piece of work: the largest first, each to the node with the least."""
    totals, node_of = [0.0] * nodes, np.zeros(len(loads), int)
    for piece in np.argsort(-loads, kind="stable").tolist():
        node_of[piece] = node = totals.index(min(totals))
        totals[node] += loads[piece]
    return node_of


class Delivery:
    """Splits a stack's request among the nodes, audits their replies, and joins them into one.

    All nodes are asked at once, unless real sites train in turn.
    """

    def __init__(self, stack: Stack, request: RoundRequest, federation: Federation) -> None:
        self.request, self._federation, self._layout = request, federation, stack.layout
        self._reply, given = RoundReply.empty(request), request.assignments
        trains = given.trains
        needed = given.seen > 0 if request.buffers_only else ~stack.dropped()
        self._waiting = self._destinations(
            np.flatnonzero(trains | needed & request.scored[given.run])
        )
        at_sites = not federation.data_summary.simulated
        self._one_by_one = request.order == "in turn" and trains.any() and at_sites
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
                _Destination(s, federation.node_of(s), index[sites == s], s * (s in parties))
                for s in in_order
            ]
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
        return [_Destination("", nodes[at], index[share == at]) for at in np.unique(share)]

    def messages(self) -> list[Message]:
        """Return the messages that can be sent now."""
        count = 1 if self._one_by_one else len(self._waiting)
        now, self._waiting = self._waiting[:count], self._waiting[count:]
        request, messages = replace(self.request, carried=self._reply.carried), []
        identifier = secure_sums.new_identifier()
        for index, destination in enumerate(now):
            part, runs = request.part(destination.assignments)
            if destination.party:
                part = replace(part, masking=Masking(identifier, destination.party))
            self._sent[tag := f"{request.round}.{index}"] = destination, part, runs
            messages.append(self._federation.message(destination.node, part, tag))
        return messages

    def collect(
        self, replies: Iterable[Message], exchange: Callable[[Sequence[Message]], list[Message]]
    ) -> RoundReply:
        """Add up the replies in the order of the messages. `exchange` asks any further sites."""
        repeats = 0
        while self._sent:
            sent, self._sent = self._sent, {}
            by_tag = {reply.metadata.group_id: reply for reply in replies}
            answers = {tag: wire.from_content(by_tag.pop(tag).content) for tag in sent}
            if any(isinstance(answer, MaskIsUsed) for answer in answers.values()):
                if (repeats := repeats + 1) > _MOST_REPEATS:
                    raise RunError("A site keeps refusing new masks. Check its records' folder.")
                self._waiting, sent = [destination for destination, _, _ in sent.values()], {}
            if masked := {tag: part for tag, (_, part, _) in sent.items() if part.masking}:
                found = secure_sums.unmask_round([*masked.values()], [*map(answers.get, masked)])
                answers |= zip(masked, found, strict=True)
            for tag, (destination, part, runs) in sent.items():
                reply = audit(part, answers.pop(tag), destination.site)
                self._add(reply, destination.assignments, runs)
            if self._waiting:
                replies = exchange(self.messages())
        relay.take_last_weights(self.request, self._reply, self._layout)
        return self._reply

    def _add(self, part: RoundReply, index: Array, runs: Array) -> None:
        whole, count = self._reply, len(self.request.assignments.run)
        whole.notes += part.notes
        for name, values in part.values.items():
            whole.slot(name, (count, *values.shape[1:]), values.dtype.type(0))[index] = values
        for rows, scores in part.scores.items():
            whole.scores_of(rows, count).put(index, scores)
        for at, number in enumerate(runs):
            add_to(whole.sent[number], part.sent[at])
            add_to(whole.evidence[number], part.evidence[at])
            for rows, totals in part.totals[at].items():
                whole.totals[number].setdefault(rows, Totals()).add(totals)
        if part.states:
            whole.states = whole.states or [{} for _ in range(count)]
            for at, state in zip(index, part.states, strict=True):
                whole.states[at].update(state)
        if part.models is not None:
            if whole.models is None:
                whole.models = np.zeros(self.request.models.shape)
            for number, model in zip(runs, part.models, strict=True):
                whole.models[number] += model
        relay.carry_on(self.request, whole, part, runs)
