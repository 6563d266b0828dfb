"""IFCA (Ghosh et al., NeurIPS 2020), with model averaging: strategy=examples.ifca:IFCA"""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


@dataclass
class IFCA(Algorithm):
    clusters: int = 2
    needs_models = needs_sent = True

    def init(self, model: Array) -> Arrays:
        return {"models": np.random.default_rng(0).normal(model, 0.01, (self.clusters, len(model)))}

    def broadcast(self, state: Arrays) -> Arrays:
        return state

    def bytes_down(self, state: Arrays, round: Round) -> int:
        return 4 * state["models"].size  # no client needs the global model

    def prepare(self, job: Job) -> None:
        job.state["cluster"] = np.argsort([job.loss(model) for model in job.received["models"]])[0]
        job.model[job.layout.trained] = job.received["models"][job.state["cluster"]]

    def finish(self, job: Job, trained: Array) -> Update:
        return Update(trained, send={"cluster": job.state["cluster"]})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        models = state["models"].copy()
        chosen = np.array([round.sent[client]["cluster"] for client in round.clients])
        for cluster in np.unique(chosen):
            weights = round.weights * (chosen == cluster)
            models[cluster] = weights @ round.models / weights.sum()
        return models[np.bincount(chosen).argmax()], {"models": models}

    def personalise(self, job: Job, train: object) -> Array:
        return min(job.received["models"], key=job.loss)
