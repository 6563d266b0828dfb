"""Adding up the jobs of a round, so that only sums leave the node."""

import numpy as np
from scipy.linalg.blas import daxpy

from clients.jobs import Visit
from clients.protocol.algorithm import Update
from clients.protocol.messages import RoundReply, RoundRequest, add_to
from clients.protocol.specs import Array, Layout

_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2


class Totals:
    """The reply under way. `starts` [runs, parameters] is what each run's next job starts from."""

    def __init__(self, request: RoundRequest) -> None:
        self.request, self.reply = request, RoundReply.empty(request)
        self.count = len(request.assignments.run)
        self.starts = request.models if request.carried is None else request.carried
        if (request.assignments.shard >= 0).any():
            self.reply.models = np.zeros(request.models.shape)
        if request.order == "in turn":
            self.reply.carried = self.starts = self.starts.copy()

    def add_receipts(self, visits: list[Visit]) -> None:
        """Note which rows were handed over, for the server to audit."""
        receipts = self.reply.slot("receipt", (self.count, 2), 0)
        receipts[[visit.assignment for visit in visits]] = [visit.shard.receipt for visit in visits]

    def add(
        self, visits: list[Visit], models: Array, updates: list[Update], layout: Layout
    ) -> None:
        """Add trained models, [visits, parameters], and what else their clients send."""
        reply = self.reply
        assert reply.models is not None
        assignments, runs = np.array([(visit.assignment, visit.run) for visit in visits]).T
        with np.errstate(over="ignore", invalid="ignore"):
            diverged = ~(np.vecdot(models, models) < _LARGEST_SQUARE)
        reply.slot("diverged", (self.count,), False)[assignments] = diverged
        models[diverged] = 0
        for visit, model in zip(visits, models, strict=True):
            daxpy(model, reply.models[visit.run], a=visit.weight)  # in place, and keeping the GIL
        for visit, update in zip(visits, updates, strict=False):
            add_to(reply.sent[visit.run], update.send, visit.weight)
            if update.state:
                reply.states = reply.states or [{} for _ in range(self.count)]
                reply.states[visit.assignment].update(update.state)
        if self.request.each_model:
            reply.slot("model", (self.count, layout.size), np.float32(0))[assignments] = models
        if reply.carried is not None:  # the next client takes the weights, but not the intercept
            intercept = layout.part("intercept")
            models[:, intercept] = self.request.models[runs, intercept]
            self.starts[runs] = models
