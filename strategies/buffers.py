"""Having the clients estimate a model's buffers anew before it is scored."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message

from strategies.delivery import Delivery
from strategies.federation import Federation
from strategies.round import make_request
from strategies.stack import Stack


def calibrate(
    stack: Stack, federation: Federation, exchange: Callable[[Sequence[Message]], list[Message]]
) -> None:
    """Replace the buffers of the runs that ask for it and are about to be scored."""
    due = stack.scored(stack.progress.exchanges) & [plan.calibrate for plan in stack.plans]
    if not due.any():
        return
    request = make_request(stack, stack.progress.exchanges + 1, stack.progress.models)
    given = replace(request.assignments, shard=np.full_like(request.assignments.shard, -1))
    request = replace(request, assignments=given, scored=due, states=(), calibrate=True)
    delivery = Delivery(stack, request, federation)
    sums = delivery.collect(exchange(delivery.messages()), exchange).models
    assert sums is not None
    totals, buffers = (
        np.bincount(given.run, given.weight * (given.seen > 0)),
        stack.layout.part("buffers"),
    )
    stack.progress.models[due, buffers] = sums[due, buffers] / totals[due, None]
    for number in np.flatnonzero(due).tolist():
        stack.keep_model(number, stack.progress.exchanges)
