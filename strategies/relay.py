"""The server's side of clients that train in turn. `clients/relay.py` is a node's."""

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.messages import RoundReply, RoundRequest
from clients.protocol.model import Layout


def carry_on(request: RoundRequest, whole: RoundReply, part: RoundReply, runs: Array) -> None:
    """Note where one node's clients have got to, for the next node to start from."""
    if part.carried is not None:
        whole.carried = request.models.copy() if whole.carried is None else whole.carried
        whole.carried[runs] = part.carried


def take_last_weights(request: RoundRequest, reply: RoundReply, layout: Layout) -> None:
    """Make the sum of the models that of the last client's, but for the intercepts."""
    if reply.carried is not None and reply.models is not None:
        given, intercept = request.assignments, layout.part("intercept")
        intercepts = reply.models[:, intercept]
        reply.models = reply.carried * np.bincount(given.run, given.weight * given.trains)[:, None]
        reply.models[:, intercept] = intercepts
