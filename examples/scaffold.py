"""SCAFFOLD (Karimireddy et al., ICML 2020), with the control variates of its option II.

In this folder: fedgen run strategy=fedavg,scaffold:Scaffold partition=dirichlet trials=20
"""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


@dataclass
class Scaffold(Algorithm):
    """Corrects each local gradient by c - cᵢ, the gap between everyone's and the client's own."""

    global_lr: float = 1.0

    def init(self, model: Array) -> Arrays:
        return {"c": np.zeros(len(model))}

    def broadcast(self, state: Arrays) -> Arrays:
        return state

    def prepare(self, job: Job) -> None:
        job.gradient_offset = job.received["c"] - job.state.get("c", 0.0)

    def finish(self, job: Job, trained: Array) -> Update:
        change = (job.start - trained) / (job.step_count * job.lr) - job.received["c"]
        return Update(trained, send={"c": change}, state={"c": job.state.get("c", 0.0) + change})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        model = round.model + self.global_lr * (round.mean - round.model)
        return model, {"c": state["c"] + round.share * round.means["c"]}
