"""Qu et al., "Generalized Federated Learning via Sharpness Aware Minimization" (ICML 2022)."""

from dataclasses import dataclass, field

from clients.protocol.ranges import Amount
from fedgen_flwr import Algorithm, Job


@dataclass(frozen=True)
class FedSAM(Algorithm):
    """A local step takes its batch's gradient at w + ρ g / |g|, where g is the gradient at w."""

    rho: Amount = field(default=0.05, metadata={"help": "the radius ρ of the ascent"})
    memoryless = True

    def prepare(self, job: Job) -> None:
        job.sharpness = self.rho
