"""The defaults under `epsilon`. They follow from public facts: the keys, and the counts of rows."""

import math

from clients.learners.family import PrivateSteps, rounded
from clients.protocol.accounting import delta_for, mu_for
from fedgen_flwr.config.catalogue import Value
from fedgen_flwr.config.keys import USUAL_HELD_OUT, Config
from strategies.data_summary import DataSummary


def private_default(
    key: str, config: Config, steps: PrivateSteps, data: DataSummary
) -> Value | None:
    """Return a key's default, or None if `epsilon` does not change it.

    The keys above it in the table of defaults must be filled in.
    """
    K = max(config.K, 1)  # a setting that has no client is refused later
    drawn = config.per_round or K
    owners = len(data.clients) if config.has_named_clients else 0
    n = max(config.n or (1 - USUAL_HELD_OUT) * data.rows / (owners or K), 1)
    # The rows of a client's round, and in how many rounds a row trains.
    shard, visits = n * K / drawn / config.R, config.passes
    if config.schedule == "epochs":
        shard, visits = n, math.ceil(config.R * drawn / K)

    def noise_per_step_size(batch_size: int, clip: float, anneal: float) -> float:
        """Return the deviation that the noise adds to each final parameter, at lr=1."""
        batches = math.ceil(shard / batch_size)
        count = config.total_rounds * config.epochs * batches
        mu = mu_for(config.epsilon, delta_for(round(K * n)))
        multiplier = math.sqrt(config.epochs * visits) / mu
        in_a_step = clip * multiplier / (shard / batches) / math.sqrt(drawn)
        mean_square = 1 if anneal == 1 else (anneal**2 - 1) / (2 * math.log(anneal))
        return in_a_step * math.sqrt(count * mean_square) / (1 - config.momentum)

    if key == "batch-size":
        # The whole shard, since sampling earns no credit; or less, to take more steps. That costs
        # no privacy, but in B batches the final model has B^1.5 times the noise.
        whole = config.n or data.rows
        noise = steps.most_lr * noise_per_step_size(whole, steps.clip, steps.anneal)
        batches = min(math.floor((steps.noise / noise) ** (2 / 3)), steps.most_batches)
        return math.ceil(shard / batches) if batches > 1 else whole
    if key == "lr":
        noise = noise_per_step_size(config.batch_size, config.row_clip, config.anneal)
        return rounded(min(steps.noise / noise, steps.most_lr))
    others: dict[str, Value] = {
        "solver": "sgd",
        "epochs": math.ceil(steps.steps / visits),
        "anneal": steps.anneal,
        "row-clip": rounded(steps.clip),
    }
    return others.get(key)
