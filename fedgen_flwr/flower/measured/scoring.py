"""Having an app's own `evaluate` score a model, on every client's rows."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from clients.protocol.errors import Note, warning
from fedgen_flwr.flower.measured.client import HELD_OUT, TRAINING
from fedgen_flwr.flower.measured.replies import (
    ClientAnswer,
    Score,
    UnusableError,
    from_mod,
    name_in,
    read_score,
)
from fedgen_flwr.flower.measured.shards import Shards

_ADD_THE_HOOK = "Give its ClientApp fedgen_flwr.measuring_mod, and call rows_to_score in evaluate."
_SAME_ROWS = (
    "every client gives the same score for its training rows as for its held-out ones, so there is "
    "no gap. Let evaluate score what rows_to_score returns."
)


@dataclass
class Scorer:
    """Asks the clients, and tells of each client whose answer is of no use."""

    grid: Grid
    accuracy: str
    metrics: tuple[str, ...]
    timeout: float
    tell: Callable[[Note], None]
    shards: Shards | None
    _names: dict[int, str] = field(default_factory=dict)

    def score(
        self, content: RecordDict, kind: str, trained: Collection[int], unseen: Collection[int]
    ) -> list[ClientAnswer]:
        """Send an evaluation's `content`, and return the scores of the clients that gave one."""
        replies = self._ask(content, kind, [*trained, *unseen], HELD_OUT)
        for node, reply in replies.items():
            if name := name_in(reply):
                self._names[node] = name
        held = self._usable(replies)
        scored = [node for node in trained if node in held]
        lacking = [node for node in scored if not from_mod(replies[node], "given")]
        if lacking and not any(from_mod(reply, "given") is not None for reply in replies.values()):
            text = (
                "No client scores its training rows, so there is no gap. Nor can FedGen tell "
                "whether a client scores the global model, or one with parts of its own."
            )
            self.tell(Note(f"{text} {_ADD_THE_HOOK}"))
        else:
            for node in lacking:
                text = f"{self._name(node)} does not score its training rows, so there is no gap."
                self.tell(warning(f"{text} {_ADD_THE_HOOK}"))
        training = self._usable(self._ask(content, kind, [] if lacking else scored, TRAINING))
        if any(s.risk for s in training.values()) and training.items() <= held.items():
            self.tell(warning(_SAME_ROWS))
            training = {}
        return [
            ClientAnswer(
                self._name(node),
                node in unseen,
                score,
                training.get(node),
                personal=bool(from_mod(replies[node], "personal")),
            )
            for node, score in held.items()
        ]

    def _name(self, node: int) -> str:
        return self._names.get(node, f"node {node}")

    def _ask(
        self, content: RecordDict, kind: str, nodes: list[int], rows: str
    ) -> dict[int, Message | None]:
        messages = [Message(copy.deepcopy(content), node, kind, group_id=rows) for node in nodes]
        if self.shards and rows == TRAINING:
            for message in messages:
                message.content = self.shards.to_score(
                    message.content, message.metadata.dst_node_id
                )
        replies = self.grid.send_and_receive(messages, timeout=self.timeout) if nodes else ()
        # A dead node's error names another source, so replies go by the message that they answer.
        by_id = {reply.metadata.reply_to_message_id: reply for reply in replies}
        return {m.metadata.dst_node_id: by_id.get(m.metadata.message_id) for m in messages}

    def _usable(self, replies: dict[int, Message | None]) -> dict[int, Score]:
        scores = {}
        for node, reply in replies.items():
            try:
                scores[node] = read_score(reply, self.accuracy, self.metrics)
            except UnusableError as fault:
                self.tell(
                    warning(f"{self._name(node)} {fault}. It is left out of that round's figures.")
                )
        return scores
