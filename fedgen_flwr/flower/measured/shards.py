"""The shard limit for another app: naming each round's shard, and auditing the receipts."""

from collections import defaultdict
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict

from clients.protocol.errors import InputError, RunError
from clients.protocol.messages import receipt
from fedgen_flwr.flower.measured.client import RECORD
from fedgen_flwr.flower.measured.cutting import positions_in
from fedgen_flwr.flower.measured.replies import examples_in, name_in


class Shards:
    """Has every client train on its shard r alone in round r.

    Attributes:
        count: How many shards there are; 0 until the app has said how many rounds it will run.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._due: dict[int, int] = {}
        self._rows: dict[int, int] = {}
        self._trained: dict[int, list[int]] = defaultdict(list)
        self._breach: Exception | None = None

    def assign(self, messages: list[Message], round_: int) -> None:
        """Name the round's shard in these messages, which ask for training."""
        if round_ > self.count:
            self._breach = InputError(
                f"The app starts round {round_}, and has no shard for it. If its loop is its own, "
                "or it has several, give all its rounds as measured(shards=R)."
            )
        self.require_kept()
        for message in messages:
            message.content = self._naming([round_ - 1], message.content)
            self._due[message.metadata.dst_node_id] = round_ - 1

    def to_score(self, content: RecordDict, node: int) -> RecordDict:
        """Return an evaluation's content with the shards that a node has trained on."""
        return self._naming(self._trained[node], content)

    def _naming(self, shards: list[int], content: RecordDict) -> RecordDict:
        return RecordDict(
            {**content, RECORD: ConfigRecord({"shards": shards, "count": self.count})}
        )

    def audit(self, reply: Message) -> None:
        """Stop the app unless a reply's receipt is that of its shard. The app never sees it."""
        node = reply.metadata.src_node_id
        if (shard := self._due.pop(node, None)) is None:
            return
        try:
            self._check(reply, shard)
        except (InputError, RunError) as breach:
            self._breach = breach
            raise
        self._trained[node].append(shard)

    def _check(self, reply: Message, shard: int) -> None:
        node = reply.metadata.src_node_id
        who = f"In round {shard + 1}, {name_in(reply) or f'node {node}'}"
        answer: Any = reply.content.pop(RECORD, {})
        if "refusal" in answer:
            raise InputError(f"{who} stopped, as {answer['refusal']}")
        if "receipt" not in answer:
            raise InputError(
                f"{who} sent no receipt, so it may have trained on all its rows. Give its "
                "ClientApp fedgen_flwr.measuring_mod, and call rows_to_train in train."
            )
        rows, given = self._rows.setdefault(node, answer["rows"]), tuple(answer["receipt"])
        if given != (due := receipt(positions_in([shard], self.count, rows))):
            raise RunError(
                f"{who} broke the shard limit: the {given[0]} rows that it trained on are not the "
                f"{due[0]} of its shard. The app was stopped."
            )
        if examples_in(reply) == rows > due[0]:
            raise InputError(
                f"{who} reports all its {rows} examples, and its shard has {due[0]}. Train on what "
                "rows_to_train returns, and report the length of that."
            )

    def require_kept(self) -> None:
        """Raise any breach again, since Flower's older API takes it for one client's failure."""
        if self._breach:
            raise self._breach
