"""Power-of-Choice (Cho, Wang and Joshi, AISTATS 2022), in its form rpow-d.

fedgen run strategy=fedavg,examples.power_of_choice:PowerOfChoice schedule=epochs per-round=2
"""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Algorithm, Array, Arrays, Draw, Job, Round, Update


@dataclass
class PowerOfChoice(Algorithm):
    """Of some clients that are drawn by size, those train whose last reported loss is highest."""

    polled: int = 6
    needs_sent = True

    def select(self, state: Arrays, draw: Draw) -> Array:
        K, count = len(draw.names), len(draw.drawn)
        size = np.clip(self.polled, count, K)
        polled = draw.rng.choice(K, size, replace=False, p=draw.rows / draw.rows.sum())
        losses = state.get("losses", np.full(K, np.inf))
        return polled[np.argsort(-losses[polled], kind="stable")[:count]]

    def finish(self, job: Job, trained: Array) -> Update:
        # The paper reports the mean loss over the local steps. This is the loss before them.
        return Update(trained, send={"loss": np.array(job.loss(job.start))})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        losses = state.get("losses", np.full(len(round.names), np.inf)).copy()
        for client, sent in round.sent.items():
            losses[client] = sent["loss"]
        round.record(loss=float(round.means["loss"]))
        return round.mean, {"losses": losses}
