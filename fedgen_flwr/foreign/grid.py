"""A Grid that hides the unseen clients from an app, and notices each new global model."""

import copy
import random
import threading
import time
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from clients.protocol.errors import InputError

SETTLING_SECONDS = 5.0
"""Nodes register one by one. The unseen are drawn once no new one has come for so long."""


class MeasuringGrid(Grid):
    """Passes an app's messages on unchanged, and calls `on_model` once for each round's model.

    `on_model` gets the content and the type of an evaluation, or None if clients get models that
    differ. The older API sends from many threads, which wait while it runs.

    Attributes:
        round: How many rounds of training have been sent.
        trained, unseen: Node ids.
        bytes_sent: The arrays of the training messages and their replies.
    """

    def __init__(
        self,
        grid: Grid,
        unseen: int | float,
        on_model: Callable[[tuple[RecordDict, str] | None], None],
    ) -> None:
        self._grid, self._wanted, self._on_model = grid, unseen, on_model
        self.round = self.scored = self.bytes_sent = 0
        self.trained: set[int] = set()
        self.unseen: set[int] = set()
        self._lock, self._start = threading.RLock(), ("", b"")
        self._template: tuple[RecordDict, str] | None = None
        self._has_own_template = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def create_message(self, *arguments: Any, **options: Any) -> Message:
        return self._grid.create_message(*arguments, **options)

    def draw_unseen(self) -> None:
        """Wait for the nodes, and keep some out of the app's sight."""
        nodes: set[int] = set()
        changed = time.monotonic()
        while self._wanted and (not nodes or time.monotonic() - changed < SETTLING_SECONDS):
            if (now := set(self._grid.get_node_ids())) != nodes:
                nodes, changed = now, time.monotonic()
            time.sleep(SETTLING_SECONDS / 20)
        count = int(self._wanted)
        if 0 < self._wanted < 1:
            count = max(1, round(self._wanted * len(nodes)))
        if count and count >= len(nodes):
            raise InputError(f"unseen={self._wanted} leaves none of {len(nodes)} nodes. Lower it.")
        # Flower's strategies sample with the global generator, which must stay as it is.
        self.unseen = set(random.SystemRandom().sample(sorted(nodes), count))

    def get_node_ids(self) -> Iterable[int]:
        return [node for node in self._grid.get_node_ids() if node not in self.unseen]

    def get_nodes(self) -> Iterable[Any]:
        return [node for node in self._grid.get_nodes() if node.node_id not in self.unseen]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(self._outgoing(list(messages)))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._incoming(list(self._grid.pull_messages(message_ids)))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        replies = self._grid.send_and_receive(self._outgoing(list(messages)), timeout=timeout)
        return self._incoming(list(replies))

    def _outgoing(self, messages: list[Message]) -> list[Message]:
        with self._lock:
            with_models = [message for message in messages if message.content.array_records]
            if message := next((m for m in with_models if _is(m, "evaluate")), None):
                self._template = copy.deepcopy(message.content), message.metadata.message_type
                self._has_own_template = True
                if _digest(message.content) != self._start[1]:
                    self._score()
            if training := [m for m in with_models if _is(m, "train")]:
                self._before_training(training)
        return messages

    def _before_training(self, messages: list[Message]) -> None:
        contents = {id(message.content): message.content for message in messages}
        digests, group = set(map(_digest, contents.values())), messages[0].metadata.group_id
        same_round = group and group == self._start[0]
        if len(digests | {self._start[1]} if same_round else digests) > 1:
            self._on_model(None)
        if not same_round and (group or self._start[1] not in digests):
            content = messages[0].content
            if not self._has_own_template:  # the older API names its records after the task
                renamed = {key.replace("fitins.", "evaluateins."): r for key, r in content.items()}
                self._template = copy.deepcopy(RecordDict(renamed)), "evaluate"
            self.score_model(next(iter(content.array_records.values())))
            self.round, self._start = self.round + 1, (group, _digest(content))
        self.bytes_sent += sum(map(_array_bytes, messages))

    def score_model(self, arrays: ArrayRecord) -> None:
        """Have this scored as the latest round's model, unless one has been."""
        if self._template and len(arrays):
            content = self._template[0]
            content[next(iter(content.array_records))] = copy.deepcopy(arrays)
            self._score()

    def _score(self) -> None:
        if self.scored < self.round:
            self.scored = self.round
            self._on_model(self._template)

    def _incoming(self, replies: list[Message]) -> list[Message]:
        with self._lock:
            for reply in (
                reply for reply in replies if _is(reply, "train") and reply.has_content()
            ):
                self.trained.add(reply.metadata.src_node_id)
                self.bytes_sent += _array_bytes(reply)
        return replies


def _is(message: Message, category: str) -> bool:
    return message.metadata.message_type.partition(".")[0] == category


def _array_bytes(message: Message) -> int:
    return sum(
        len(a.data) for record in message.content.array_records.values() for a in record.values()
    )


def _digest(content: RecordDict) -> bytes:
    digest = blake2b()
    for array in next(iter(content.array_records.values())).values():
        digest.update(array.data)
    return digest.digest()
