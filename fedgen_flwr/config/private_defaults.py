"""The defaults under `epsilon`. They follow from public facts: the keys, and the counts of rows."""

import math
from typing import Any

from clients.learners.family import PrivateSteps, rounded
from clients.protocol.accounting import delta_for, mu_for
from strategies.data_summary import DataSummary

_USUAL_TRAINING_SHARE = 0.8


def private_default(key: str, config: Any, steps: PrivateSteps, data: DataSummary) -> Any:
    """Return a key's default, where the keys above it in the table are filled in; or None."""
    match key:
        case "epochs":
            return math.ceil(steps.steps / _visits(config))
        case "batch-size":  # sampling earns no credit, so the whole shard is the best batch
            return config.n or data.rows
        case "row-clip":
            return rounded(steps.clip)
        case "lr":
            return rounded(min(steps.noise / _noise_per_step_size(config, data), steps.most_lr))
    return {"solver": "sgd", "anneal": 1.0}.get(key)


def _visits(config: Any) -> int:
    """Return in how many rounds a row trains."""
    if config.schedule != "epochs":
        return int(config.passes)
    return math.ceil(config.R * (config.per_round or config.K) / max(config.K, 1))


def _noise_per_step_size(config: Any, data: DataSummary) -> float:
    """Return the deviation that the noise adds to each parameter of the final model, at lr=1."""
    K = max(config.K, 1)
    clients, owners = config.per_round or K, len(data.clients) * (config.partition == "natural")
    n = max(config.n or _USUAL_TRAINING_SHARE * data.rows / (owners or K), 1)
    shard = n if config.schedule == "epochs" else n * K / clients / config.R
    batches = math.ceil(shard / config.batch_size)
    steps = config.R * config.passes * config.epochs * batches
    mu = mu_for(config.epsilon, delta_for(round(K * n)))
    multiplier = math.sqrt(config.epochs * _visits(config)) / mu
    in_a_step = config.row_clip * multiplier / (shard / batches) / math.sqrt(clients)
    return float(in_a_step * math.sqrt(steps) / (1 - config.momentum))
