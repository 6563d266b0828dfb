"""The client's side of a measured app. Keep its imports light."""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from flwr.app import ConfigRecord, Context, Message, RecordDict

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.messages import receipt
from fedgen_flwr.flower.measured import cutting

T = TypeVar("T")
HELD_OUT, TRAINING = "fedgen-held-out", "fedgen-training"
"""The group ids of FedGen's own messages, by the rows that they ask to be scored."""
RECORD = "fedgen"
"""The record in which FedGen names shards to a client, and in which the client's mod answers."""


@dataclass
class _Exchange:
    """What FedGen has asked of the app's handler that is running, and what that has done.

    Attributes:
        rows: The message's group id, if it is one of FedGen's own.
        shards, count: Which of how many shards to train on or to score; none for all rows.
        answer: What the mod adds to the reply.
    """

    rows: str
    shards: Sequence[int]
    count: int
    state: RecordDict
    answer: dict[str, Any] = field(default_factory=dict)


_exchange: ContextVar[_Exchange | None] = ContextVar("fedgen", default=None)


def measuring_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A Flower mod that lets `measured` ask for the risk on the training rows, and name shards.

    Without shards it leaves the app's own messages alone.
    """
    rows = message.metadata.group_id if message.metadata.group_id in (HELD_OUT, TRAINING) else ""
    asked: Any = message.content.get(RECORD, {})
    if not (rows or asked):
        return call_next(message, context)
    exchange = _Exchange(rows, asked.get("shards", ()), asked.get("count", 0), context.state)
    token = _exchange.set(exchange)
    keeps_arrays = rows == HELD_OUT and bool(context.state.array_records)
    try:
        without = _without_state(message, context, call_next) if keeps_arrays else None
        reply = call_next(message, context)
    except InputError as error:  # Flower's strategies would go on without this client
        reply, exchange.answer["refusal"] = Message(RecordDict(), reply_to=message), str(error)
    finally:
        _exchange.reset(token)
    if reply.has_content():
        name = context.node_config.get("name", context.node_config.get("partition-id", ""))
        personal = "yes" if keeps_arrays and without != _numbers(reply) else ""
        reply.content[RECORD] = ConfigRecord(
            {"name": str(name), "personal": personal} | exchange.answer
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
    """Return `held_out`, or `training` when FedGen asks for those. Call it in your `evaluate`.

    Under `shards`, give it all training rows. It keeps those that have trained.
    """
    if (exchange := _exchange.get()) is None or not exchange.rows:
        return held_out
    exchange.answer["given"] = exchange.rows
    if RECORD in exchange.state:  # it has trained on shards, so swapped arguments show
        _require_same_rows(training, exchange)
    if exchange.rows == HELD_OUT:
        return held_out
    if not exchange.shards:
        return training
    return cutting.take(training, _positions(training, exchange), for_scoring=True)


def rows_to_train(training: T) -> T:
    """Return this round's shard of your training rows, if `measured` has `shards`; or else all.

    Call it in your `train`, with a DataLoader, a Dataset, an array or a tuple of arrays.
    """
    if (exchange := _exchange.get()) is None or exchange.rows:
        return training
    _require_same_rows(training, exchange)
    positions = _positions(training, exchange)
    exchange.answer |= {"rows": cutting.count_rows(training), "receipt": list(receipt(positions))}
    return cutting.take(training, positions)


def _positions(training: object, exchange: _Exchange) -> Array:
    return cutting.positions_in(exchange.shards, exchange.count, cutting.count_rows(training))


def _require_same_rows(training: object, exchange: _Exchange) -> None:
    mark = ConfigRecord({"order": cutting.mark_of_order(training)})  # it stays on the node
    if exchange.state.setdefault(RECORD, mark) != mark:
        raise InputError(
            "its training rows differ from one call to the next, so its shards may overlap. Split "
            "them with a fixed seed. Give all of them to rows_to_train once, and as the first "
            "argument to rows_to_score."
        )
