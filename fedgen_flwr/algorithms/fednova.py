"""Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization" (NeurIPS 2020)."""

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


class FedNova(Algorithm):
    """Averages updates per step, so that a client with more steps does not count for more.

    With aᵢ the client's effective steps and pᵢ its weight, the model moves by
    (Σ pᵢ aᵢ) Σ pᵢ Δᵢ / aᵢ. Where all clients take as many steps, that is FedAvg.
    """

    def finish(self, job: Job, trained: Array) -> Update:
        per_step = (trained - job.start) / job.effective_steps
        return Update(job.start + per_step, send={"steps": np.array(job.effective_steps)})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        return round.model + round.means["steps"] * (round.mean - round.model), state
