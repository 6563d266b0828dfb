"""Li et al., "Federated Optimization in Heterogeneous Networks" (MLSys 2020), Algorithm 2."""

from dataclasses import dataclass, field

from clients.protocol.ranges import Amount
from fedgen_flwr import Algorithm, Job


@dataclass(frozen=True)
class FedProx(Algorithm):
    """Each client minimises its loss plus μ/2 |w - w₀|², where w₀ is the global model."""

    mu: Amount = field(default=0.01, metadata={"help": "the weight μ of the pull"})
    memoryless = True
    keeps_privacy = True

    def prepare(self, job: Job) -> None:
        job.proximal += self.mu
