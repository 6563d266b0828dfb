"""Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization" (ICML 2021),
Algorithm 1."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from clients.protocol.ranges import Amount
from fedgen_flwr import Algorithm, Array, Job, Update


@dataclass(frozen=True)
class Ditto(Algorithm):
    """Beside FedAvg, each client trains its own model v on its loss plus λ/2 |v - w|².

    There w is the global model. An unseen client starts its own from that.
    """

    pull: Amount = field(default=0.1, metadata={"help": "the weight λ of the pull"})

    def finish(self, job: Job, trained: Array) -> Update:
        return Update(trained, state={"v": job.train(self._own_job(job))})

    def personalise(self, job: Job, train: Callable[[Job], Array]) -> Array:
        return job.state["v"] if "v" in job.state else train(self._own_job(job))

    def _own_job(self, job: Job) -> Job:
        """A job's pull is towards its first model, and the offset moves that to w."""
        own = job.state.get("v", job.model)
        offset = self.pull * (own[job.layout.trained] - job.start)
        return replace(job, model=own, proximal=self.pull, gradient_offset=offset)
