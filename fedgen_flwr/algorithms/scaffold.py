"""Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning"
(ICML 2020), Algorithm 1 with option II."""

from dataclasses import dataclass, field

import numpy as np

from clients.protocol.ranges import Positive
from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


@dataclass(frozen=True)
class Scaffold(Algorithm):
    """Adds c - cᵢ to each local gradient: everyone's mean gradient, less the client's own.

    After K steps of size η from x to y, cᵢ grows by (x - y) / (K η) - c. The paper has no local
    momentum. With it, K is the job's effective steps, so that cᵢ stays a gradient.
    """

    server_lr: Positive = field(default=1.0, metadata={"help": "the server's step size"})
    assumes_plain_steps = True
    keeps_privacy = True

    def init(self, model: Array) -> Arrays:
        return {"c": np.zeros(len(model))}

    def broadcast(self, state: Arrays) -> Arrays:
        return state

    def prepare(self, job: Job) -> None:
        job.gradient_offset = job.received["c"] - job.state.get("c", 0.0)

    def finish(self, job: Job, trained: Array) -> Update:
        change = (job.start - trained) / (job.effective_steps * job.lr) - job.received["c"]
        return Update(trained, send={"c": change}, state={"c": job.state.get("c", 0.0) + change})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        model = round.model + self.server_lr * (round.mean - round.model)
        return model, {"c": state["c"] + round.share * round.means["c"]}
