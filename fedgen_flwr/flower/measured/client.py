"""The client's side of a measured app. Keep its imports light."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from flwr.app import ConfigRecord, Context, Message, RecordDict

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
    keeps_arrays = rows == HELD_OUT and bool(context.state.array_records)
    try:
        without = _without_state(message, context, call_next) if keeps_arrays else None
        reply = call_next(message, context)
    finally:
        _asked.reset(token)
    if reply.has_content():
        name = context.node_config.get("name", context.node_config.get("partition-id", ""))
        personal = "yes" if keeps_arrays and without != _numbers(reply) else ""
        reply.content[RECORD] = ConfigRecord(
            {"name": str(name), "given": exchange["given"], "personal": personal}
        )
    return reply


def _without_state(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> object:
    """Evaluate as if the client kept no arrays. If that changes anything, they are in its model."""
    others = {k: v for k, v in context.state.items() if k not in context.state.array_records}
    bare = replace(context, state=RecordDict(copy.deepcopy(others)))
    try:
        return _numbers(call_next(copy.deepcopy(message), bare))
    except Exception:  # it cannot do without them
        return None


def reported(reply: Message) -> dict[str, object]:
    """Return an evaluation's metrics, which the older API puts among the settings."""
    records: Any = *reply.content.metric_records.values(), *reply.content.config_records.values()
    return {name: value for record in records for name, value in record.items()}


def _numbers(reply: Message) -> object:
    """Return what an evaluation found, but not how long it took."""
    return {name: value for name, value in reported(reply).items() if "time" not in name.lower()}


def rows_to_score(training: T, held_out: T) -> T:
    """Return `held_out`, or `training` when FedGen asks for those. Call it in your `evaluate`."""
    if (exchange := _asked.get()) is None:
        return held_out
    exchange["given"] = exchange["asked"]
    return training if exchange["asked"] == TRAINING else held_out
