"""The client's side of a measured app. Keep its imports light."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from flwr.app import ConfigRecord, Context, Message

T = TypeVar("T")
HELD_OUT, TRAINING = "fedgen-held-out", "fedgen-training"
"""The group ids of FedGen's own messages, by the rows that they ask to be scored."""
RECORD = "fedgen"

_asked: ContextVar[dict[str, str] | None] = ContextVar("fedgen", default=None)


def measuring_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A Flower mod that lets `measured` ask for the risk on the training rows.

    It leaves the app's own messages alone.
    """
    if (rows := message.metadata.group_id) not in (HELD_OUT, TRAINING):
        return call_next(message, context)
    exchange = {"asked": rows, "given": ""}
    token = _asked.set(exchange)
    try:
        reply = call_next(message, context)
    finally:
        _asked.reset(token)
    if reply.has_content():
        name = context.node_config.get("name", context.node_config.get("partition-id", ""))
        reply.content[RECORD] = ConfigRecord({"name": str(name), "given": exchange["given"]})
    return reply


def rows_to_score(training: T, held_out: T) -> T:
    """Return `held_out`, or `training` when FedGen asks for those. Call it in your `evaluate`."""
    if (exchange := _asked.get()) is None:
        return held_out
    exchange["given"] = exchange["asked"]
    return training if exchange["asked"] == TRAINING else held_out
