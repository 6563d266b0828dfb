"""Top-k with error feedback (Stich et al., NeurIPS 2018): strategy=examples.top_k:TopK"""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Algorithm, Array, Job, Update


@dataclass
class TopK(Algorithm):
    """A client sends the largest entries of its update, and adds the rest to its next one."""

    share: float = 0.01

    def finish(self, job: Job, trained: Array) -> Update:
        update = trained - job.start + job.state.get("rest", 0.0)
        k = max(1, round(self.share * len(update)))
        largest, sent = np.argpartition(np.abs(update), -k)[-k:], np.zeros(len(update))
        sent[largest] = update[largest]
        # Each entry takes a 32-bit value and a 32-bit position.
        return Update(job.start + sent, state={"rest": update - sent}, size=8 * k)
