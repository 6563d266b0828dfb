"""The adapter that makes an algorithm of any Flower Strategy, Flower's own or a user's."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import Strategy

from clients.protocol.algorithm import Algorithm, Round
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError, listing
from clients.protocol.model import Layout
from clients.protocol.plugins import build, load_factory
from clients.protocol.run import Plugin
from clients.protocol.seeds import seeded_globals
from strategies.stack import DivergedError

_NEEDS_OF_CLIENTS = {
    "FedProx": "its proximal term. Use strategy=fedprox",
    "QFedAvg": "their losses. Write an Algorithm that sends job.loss",
    "FedXgbBagging": "XGBoost. Use model=trees",
    "FedXgbCyclic": "XGBoost. Use model=trees",
    "DifferentialPrivacyClientSideFixedClipping": "clipping. Use the key clip, or epsilon",
    "DifferentialPrivacyClientSideAdaptiveClipping": "clipping. Use the key clip, or epsilon",
}
"""Flower's strategies that rely on their own ClientApp: for what, and what serves here."""
_ABOUT_MESSAGES = ("fraction_", "min_", "weighted_by_key", "arrayrecord_key", "configrecord_key")
"""The beginnings of the arguments that are no keys, since FedGen's round decides those things."""


def algorithm_of(plugin: Plugin) -> Algorithm:
    """Make the algorithm that a key names. That may be a Flower Strategy."""
    factory = load_factory(plugin.key, plugin.reference)
    made: object = factory
    if isinstance(factory, type) and issubclass(factory, Strategy):
        _refuse_by_name(factory.__mro__, plugin)
        offered = arguments_of(factory)
        try:
            made = factory(**{name: value for name, value in plugin.options if name in offered})
        except (TypeError, ValueError) as error:
            raise InputError(
                f"strategy={plugin.reference} could not be made ({error}). Correct its keys, or "
                "name a function that returns an instance."
            ) from None
    elif not hasattr(factory, "aggregate_fit"):
        made = build(plugin, Algorithm, Strategy, OlderStrategy)
    if hasattr(made, "aggregate_fit"):
        raise InputError(
            f"strategy={plugin.reference} has Flower's older API. Use the class of that name in "
            "flwr.serverapp.strategy, or keep your app and wrap it in fedgen_flwr.measured."
        )
    return FlowerStrategy(made, plugin) if isinstance(made, Strategy) else cast("Algorithm", made)


def arguments_of(kind: Callable[..., object]) -> dict[str, Any]:
    """Return the arguments that a Strategy offers as keys, with their defaults."""
    return {
        name: argument.default
        for name, argument in inspect.signature(kind).parameters.items()
        if isinstance(argument.default, bool | int | float | str)
        and not name.startswith(_ABOUT_MESSAGES)
    }


def _refuse_by_name(classes: tuple[type, ...], plugin: Plugin) -> None:
    for kind in classes:
        if kind.__module__.startswith("flwr.") and kind.__name__ in _NEEDS_OF_CLIENTS:
            raise InputError(
                f"strategy={plugin.reference}: Flower's {kind.__name__} needs its own ClientApp, "
                f"for {_NEEDS_OF_CLIENTS[kind.__name__]}."
            )


class FlowerStrategy(Algorithm):
    """Hands a Strategy each round's models as replies, and takes its aggregate.

    A Strategy keeps its state on itself, so each run has a copy of it as its state.
    """

    needs_models = True
    is_opaque = True

    def __init__(self, strategy: Strategy, plugin: Plugin) -> None:
        self._strategy, self._named = strategy, f"strategy={plugin.reference}"
        layer: Any = strategy
        while layer:  # a wrapper has the one that it wraps as its attribute `strategy`
            _refuse_by_name(type(layer).__mro__, plugin)
            self._innermost, layer = layer, getattr(layer, "strategy", None)

    def init(self, model: Array) -> Arrays:
        return {"strategy": cast("Any", copy.deepcopy(self._strategy))}

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        strategy = cast("Strategy", state["strategy"])
        with seeded_globals(int(round.rng.integers(1 << 32))), _only_warnings():
            try:
                replies = self._replies(self._configure(strategy, round), round)
                aggregated = strategy.aggregate_train(round.number, replies)
            except (KeyError, AggregationError, InconsistentMessageReplies) as error:
                raise InputError(
                    f"{self._named} failed in round {round.number} ({error!r}). It gets an empty "
                    "config, and from each client only its model and its weight. If it needs "
                    "more, write an Algorithm."
                ) from error
        if not isinstance(aggregated, tuple):
            raise InputError(f"{self._named}: aggregate_train must return arrays and metrics.")
        arrays, metrics = aggregated
        numbers = {name: value for name, value in (metrics or {}).items() if np.ndim(value) == 0}
        round.record(**cast("dict[str, float]", numbers))
        if arrays is not None:
            state["has_aggregated"] = np.array(True)
        elif round.number == round.rounds and "has_aggregated" not in state:
            raise DivergedError("the strategy skipped every round, for the reason that it logged")
        else:  # as under Flower
            round.record(skipped=1)
            return round.model, state
        names = _tensors(round.model, round.layout)
        return np.concatenate([arrays[name].numpy().ravel() for name in names]), state

    def _configure(self, strategy: Strategy, round: Round) -> dict[int, Message]:
        """Return its messages by client, if they ask for what the clients have done."""
        nodes = list(range(1, len(round.names) + 1))
        for name in ("min_available_nodes", "min_train_nodes"):
            if getattr(self._innermost, name, 0) > len(nodes):
                raise InputError(
                    f"{self._named} would wait for ever, as its {name} is above K={len(nodes)}. "
                    "Lower that, or raise K."
                )
        arrays, grid = _record(round.model, round.layout), SimpleNamespace(get_node_ids=nodes.copy)
        sent = strategy.configure_train(round.number, arrays, ConfigRecord(), cast("Grid", grid))
        messages = {message.metadata.dst_node_id - 1: message for message in sent}
        if len(messages) < len(nodes):
            raise InputError(
                f"{self._named} picks the clients of a round. Let it send to all, as "
                "fraction_train=1 does, and set the key per-round."
            )
        for content in {id(m.content): m.content for m in messages.values()}.values():
            settings = {key for own in content.config_records.values() for key in own}
            has_the_model = list(content.array_records.values()) == [arrays]
            if (further := settings - {"server-round"}) or not has_the_model:
                raise InputError(
                    f"{self._named} needs its own ClientApp, as it sends "
                    f"{listing(sorted(further)) or 'other arrays than the model'}. Write an "
                    "Algorithm, or keep your app and wrap it in fedgen_flwr.measured."
                )
        return messages

    def _replies(self, messages: dict[int, Message], round: Round) -> list[Message]:
        """Return a reply for each model. Its count of examples is the client's weight, in rows."""
        assert round.models is not None
        key = getattr(self._innermost, "arrayrecord_key", "arrays")
        count = getattr(self._innermost, "weighted_by_key", "num-examples")
        replies = []
        for client, model, weight in zip(round.clients, round.models, round.weights, strict=True):
            metrics = MetricRecord({count: float(weight * round.rows)})
            content = RecordDict({key: _record(model, round.layout), "metrics": metrics})
            replies.append(Message(content, reply_to=messages[client]))
        return replies


def _tensors(model: Array, layout: Layout) -> Arrays:
    """Return the trained parameters by their names in a network, or as 'weights'."""
    if not layout.tensors:
        return {"weights": model}
    named, firsts = layout.named(model), (tensor.names[0] for tensor in layout.tensors)
    return {name: named[name] for name in firsts if name in named}  # a tied tensor only once


def _record(model: Array, layout: Layout) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(own) for name, own in _tensors(model, layout).items()})


@contextmanager
def _only_warnings() -> Iterator[None]:
    """Silence Flower's log of each round."""
    log = logging.getLogger("flwr")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
