"""A Grid that hides the unseen clients from an app, and notices each new global model."""

import copy
import random
import threading
import time
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from clients.protocol.errors import InputError, listing, warning
from fedgen_flwr.flower.measured.record import Record
from fedgen_flwr.flower.measured.scoring import Scorer

SETTLING_SECONDS = 5.0
"""Nodes register one by one. The unseen are drawn once no new one has come for so long."""
_USUAL_MODEL_KEYS = ("arrays", "model", "parameters", "weights")


class MeasuringGrid(Grid):
    """Passes an app's messages on, and has each round's model scored and recorded once.

    The older API sends from many threads, which wait while a model is scored.

    Attributes:
        round: How many rounds of training have been sent.
        trained, unseen: Node ids.
        trained_now: Those that have trained in the latest round.
        bytes_sent: The arrays and raw bytes of the training messages and their replies.
        model_key: Which of a message's ArrayRecords is the model, if that is known.
        shards: If set, it adds a record to each training message, and audits the reply.
    """

    def __init__(self, scorer: Scorer, record: Record, model_key: str) -> None:
        self._grid, self._scorer, self._record = scorer.grid, scorer, record
        self.model_key, self.shards = model_key, scorer.shards
        self.round = self.scored = self.bytes_sent = 0
        self.trained: set[int] = set()
        self.unseen: set[int] = set()
        self.trained_now: set[int] = set()
        self._asked_now: set[int] = set()
        self._lock = threading.RLock()
        self._group, self._server_round, self._first_digest = "", "", b""
        self._template: tuple[RecordDict, str] | None = None
        self._has_own_template, self._has_global_model = False, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def create_message(self, *arguments: Any, **options: Any) -> Message:
        return self._grid.create_message(*arguments, **options)

    def draw_unseen(self, wanted: int | float) -> None:
        """Wait for the nodes, and keep a count or a share of them out of the app's sight."""
        nodes: set[int] = set()
        changed = time.monotonic()
        while wanted and (not nodes or time.monotonic() - changed < SETTLING_SECONDS):
            if (now := set(self._grid.get_node_ids())) != nodes:
                nodes, changed = now, time.monotonic()
            time.sleep(SETTLING_SECONDS / 20)
        count = int(wanted)
        if 0 < wanted < 1:
            count = max(1, round(wanted * len(nodes)))
        if count and count >= len(nodes):
            raise InputError(f"unseen={wanted} leaves none of {len(nodes)} nodes. Lower it.")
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
            with_models = [message for message in messages if self._model_in(message.content)]
            if message := next((m for m in with_models if _is(m, "evaluate")), None):
                self._template = copy.deepcopy(message.content), message.metadata.message_type
                self._has_own_template = True
                if self._digest(message.content) != self._first_digest or not self.trained_now:
                    self._score()
            if training := [m for m in with_models if _is(m, "train")]:
                self._before_training(training)
            self.bytes_sent += sum(_bytes_in(m) for m in messages if _is(m, "train"))
        return messages

    def _model_in(self, content: RecordDict) -> str:
        """Return the key of the model. An app may send other arrays beside it, or before it."""
        keys = list(content.array_records)
        if self.model_key in keys:
            return self.model_key
        if len(keys) < 2:
            return "".join(keys)
        usual = [key for key in keys if key.rpartition(".")[2] in _USUAL_MODEL_KEYS]
        if len(usual) == 1:
            return usual[0]
        self._stop_measuring(
            f"the app sends the ArrayRecords {listing(keys)}, so nothing is measured. Name the one "
            "that is the model with measured(model=...)."
        )
        return ""

    def _stop_measuring(self, reason: str) -> None:
        self._has_global_model = False
        self._record.tell(warning(reason))

    def _digest(self, content: RecordDict) -> bytes:
        digest = blake2b()
        for array in content.array_records[self._model_in(content)].values():
            digest.update(array.data)
        return digest.digest()

    def _before_training(self, messages: list[Message]) -> None:
        contents = {id(message.content): message.content for message in messages}
        digests, group = set(map(self._digest, contents.values())), messages[0].metadata.group_id
        content, nodes = messages[0].content, {m.metadata.dst_node_id for m in messages}
        server_round = "".join(
            str(r.get("server-round", "")) for r in content.config_records.values()
        )
        # After a round in which every client failed, the model is the same as before.
        goes_on = self._first_digest in digests and server_round == self._server_round
        same_round = group == self._group if group else goes_on and not nodes & self._asked_now
        if len(digests | {self._first_digest} if same_round else digests) > 1:
            self._stop_measuring(
                "the app sends its clients different models, so from here on none is measured."
            )
        if not same_round:
            if not self._has_own_template:  # the older API names its records after the task
                renamed = {key.replace("fitins.", "evaluateins."): r for key, r in content.items()}
                self._template = copy.deepcopy(RecordDict(renamed)), "evaluate"
            self.score_model(content.array_records[self._model_in(content)])
            self.round, self.trained_now, self._asked_now = self.round + 1, set(), set()
            self._group, self._server_round = group, server_round
            self._first_digest = self._digest(content)
        self._asked_now |= nodes
        if self.shards:
            self.shards.assign(messages, self.round)

    def score_model(self, arrays: ArrayRecord) -> None:
        """Have this scored as the latest round's model, unless one has been."""
        if self._template and len(arrays):
            content = self._template[0]
            content[self._model_in(content)] = copy.deepcopy(arrays)
            self._score()

    def _score(self) -> None:
        """Record the latest round's scores. Whatever goes wrong in that, the app goes on."""
        if self.shards:
            self.shards.require_kept()
        if not self._template or self.scored == self.round:
            return
        self.scored = self.round
        if not self._has_global_model:
            return
        if not self.trained_now:
            self._record.tell(warning(f"every client's training failed in round {self.round}."))
        try:
            scores = self._scorer.score(*self._template, sorted(self.trained), sorted(self.unseen))
            lost = len(self.trained) + len(self.unseen) - len(scores)
            self._record.add_round(self.round, scores, self.bytes_sent, lost)
        except Exception as error:
            self._record.skip_round(self.round, repr(error))

    def _incoming(self, replies: list[Message]) -> list[Message]:
        with self._lock:
            for reply in (r for r in replies if _is(r, "train") and r.has_content()):
                if self.shards:
                    self.shards.audit(reply)
                self.bytes_sent += _bytes_in(reply)
                # Secure aggregation also trades keys in such messages, before any model is sent.
                if (node := reply.metadata.src_node_id) in self._asked_now:
                    self.trained_now.add(node)
                    self.trained.add(node)
        return replies


def _is(message: Message, category: str) -> bool:
    return message.metadata.message_type.partition(".")[0] == category


def _bytes_in(message: Message) -> int:
    """Count arrays, and raw bytes too, in which secure aggregation sends its masked models."""
    content = message.content
    values = [value for record in content.config_records.values() for value in record.values()]
    raw = values + [item for value in values if isinstance(value, list) for item in value]
    raw += [array.data for record in content.array_records.values() for array in record.values()]
    return sum(len(item) for item in raw if isinstance(item, bytes))
