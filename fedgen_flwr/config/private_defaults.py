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
        case "batch-size":
            return _batch_size(config, steps, data)
        case "row-clip":
            return rounded(steps.clip)
        case "lr":
            noise = _noise_per_step_size(
                config, data, config.batch_size, config.row_clip, config.anneal
            )
            return rounded(min(steps.noise / noise, steps.most_lr))
    return {"solver": "sgd", "anneal": steps.anneal}.get(key)


def _batch_size(config: Any, steps: PrivateSteps, data: DataSummary) -> int:
    """Return the whole shard, since sampling earns no credit; or less, to take more steps.

    Smaller batches cost no privacy. But in B batches the final model has B^1.5 times the noise.
    """
    whole = int(config.n or data.rows)
    noise = steps.most_lr * _noise_per_step_size(config, data, whole, steps.clip, steps.anneal)
    batches = min(math.floor((steps.noise / noise) ** (2 / 3)), steps.most_batches)
    return math.ceil(_shard_rows(config, data) / batches) if batches > 1 else whole


def _visits(config: Any) -> int:
    """Return in how many rounds a row trains."""
    if config.schedule != "epochs":
        return int(config.passes)
    drawn = config.per_round or config.K
    return math.ceil(config.R * drawn / max(config.K, 1))


def _training_rows(config: Any, data: DataSummary) -> float:
    owners = len(data.clients) if config.partition == "natural" else 0
    return float(
        max(config.n or _USUAL_TRAINING_SHARE * data.rows / (owners or max(config.K, 1)), 1)
    )


def _shard_rows(config: Any, data: DataSummary) -> float:
    n, K = _training_rows(config, data), max(config.K, 1)
    return n if config.schedule == "epochs" else float(n * K / (config.per_round or K) / config.R)


def _noise_per_step_size(
    config: Any, data: DataSummary, batch_size: int, clip: float, anneal: float
) -> float:
    """Return the deviation that the noise adds to each parameter of the final model, at lr=1."""
    K, shard = max(config.K, 1), _shard_rows(config, data)
    batches = math.ceil(shard / batch_size)
    steps = config.R * config.passes * config.epochs * batches
    mu = mu_for(config.epsilon, delta_for(round(K * _training_rows(config, data))))
    multiplier = math.sqrt(config.epochs * _visits(config)) / mu
    in_a_step = clip * multiplier / (shard / batches) / math.sqrt(config.per_round or K)
    mean_square = 1 if anneal == 1 else (anneal**2 - 1) / (2 * math.log(anneal))
    return float(in_a_step * math.sqrt(steps * mean_square) / (1 - config.momentum))
