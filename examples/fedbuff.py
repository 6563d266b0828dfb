"""FedBuff (Nguyen et al., AISTATS 2022): strategy=examples.fedbuff:FedBuff schedule=epochs

`per-round` clients work at a time, and a round is one step of the server.
"""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Draw, Round


@dataclass
class FedBuff(Algorithm):
    """The server steps once `buffer` updates have arrived, and discounts the stale ones."""

    buffer: int = 2
    needs_models = True

    def select(self, state: Arrays, draw: Draw) -> Array:
        busy = state.get("client", np.zeros(0))
        idle = np.setdiff1d(range(len(draw.names)), busy)
        return draw.rng.choice(idle, len(draw.drawn) - len(busy), replace=False)

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        durations = np.abs(round.rng.normal(size=len(round.clients)))  # as in the paper
        started = {
            "client": round.clients,
            "step": round.models - round.model,
            "round": np.full(len(durations), round.number),
            "wait": durations,
        }
        jobs = {k: np.concatenate([state[k], v]) for k, v in started.items()} if state else started
        arrived, late = np.split(np.argsort(jobs["wait"]), [self.buffer])
        staleness = round.number - jobs["round"][arrived]
        round.record(staleness=staleness.mean())
        step = (1 + staleness) ** -0.5 @ jobs["step"][arrived] / len(arrived)
        jobs["wait"] -= jobs["wait"][arrived[-1]]
        return round.model + step, {name: values[late] for name, values in jobs.items()}
