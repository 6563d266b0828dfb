"""Noticing that a message never reached its site.

The SuperLink counts a message as delivered before its own response has arrived, and never delivers
it again. A site answers messages in their order. So if it answers a later ping and not the message,
the message is lost. While it trains, the ping only waits.
"""

import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from clients.protocol.wire import PING

PING_SECONDS = 20.0
_TTL_SECONDS = 60


class Pings:
    """The pings of one exchange. They can be lost too, so a silent node gets one after another."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._last_sent: dict[int, float] = {}
        self._sent: dict[str, tuple[int, float]] = {}

    @property
    def ids(self) -> list[str]:
        """The ids of the pings that have no reply yet."""
        return list(self._sent)

    def send_if_due(self, node: int, silent_since: float) -> None:
        """Ping a node that has not answered a message since a time of `time.monotonic`."""
        now = time.monotonic()
        if now - max(silent_since, self._last_sent.get(node, silent_since)) < PING_SECONDS:
            return
        self._last_sent[node] = now
        ping = Message(RecordDict(), node, PING, ttl=_TTL_SECONDS, group_id="ping")
        for id_ in self._grid.push_messages([ping]):
            if id_:
                self._sent[id_] = node, now

    def answered(self, replies: Iterable[Message]) -> list[tuple[int, float]]:
        """Return the node of each ping that these replies answer, and when the ping was sent."""
        found = []
        for reply in replies:
            ping = self._sent.pop(reply.metadata.reply_to_message_id, None)
            if ping and not reply.has_error():  # which one that has expired gets
                found.append(ping)
        return found
