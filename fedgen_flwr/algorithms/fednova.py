"""Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization" (NeurIPS 2020)."""

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


class FedNova(Algorithm):
    """Averages updates per step, so that a client with more steps does not count for more.

    With aᵢ the client's effective steps and pᵢ its weight, the model moves by
    (Σ pᵢ aᵢ) Σ pᵢ Δᵢ / aᵢ. Where all clients take as many steps, that is FedAvg.
    """

    assumes_plain_steps = True
    keeps_privacy = True

    def finish(self, job: Job, trained: Array) -> Update:
        steps = job.effective_steps
        return Update(trained, send={"steps": np.array(steps)}, scale=1 / steps)

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        return round.model + round.means["steps"] * (round.mean - round.model), state
