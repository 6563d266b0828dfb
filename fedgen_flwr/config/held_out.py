"""The key `held-out`: how many of a client's rows train, and which are scored."""

from collections.abc import Sequence

import numpy as np

from clients.protocol.errors import InputError
from fedgen_flwr.bounds.planning import planned_share
from fedgen_flwr.certificates.base import Conditions
from fedgen_flwr.config.keys import Config
from strategies.schedule import Plan

_VALIDATION_SHARE = 0.2


def n_is_a_budget(config: Config) -> bool:
    """Whether n counts all the rows that a client may use, and not only those that train."""
    return isinstance(config.held_out, str)


def other_uses(config: Config) -> int:
    """Return for how many purposes a client keeps rows out of training: to report, to validate."""
    reports = config.population != "test" and config.held_out != "checkpoint"
    return reports + config.validates


def training_rows(sizes: Sequence[int], config: Config) -> tuple[int, ...]:
    """Return how many rows each of a run's clients trains on, given how many it has."""
    n, uses = int(config.n), other_uses(config)
    if n and not n_is_a_budget(config):
        return (n,) * len(sizes)
    sizes = [n or size for size in sizes]
    if config.held_out == "plan":
        held = _planned(sizes, uses, by_size=config.weights == "size")
        return tuple(size - uses * count for size, count in zip(sizes, held, strict=True))
    share = _VALIDATION_SHARE if config.held_out == "checkpoint" else config.held_out
    if uses * share >= 1:
        raise InputError(
            f"held-out={share:g} leaves no rows to train on, since as many again validate under "
            "tune. Lower it below 0.5."
        )
    return tuple(min(max(1, round(s * (1 - uses * share))), max(s - uses, 1)) for s in sizes)


def _planned(sizes: Sequence[int], uses: int, *, by_size: bool) -> list[int]:
    """Hold out rows in proportion to the clients' weights, and leave each as many to train on."""
    share = planned_share(sum(sizes))
    if by_size:
        return [max(1, min(round(share * size), size // (uses + 1))) for size in sizes]
    each = min(round(share * sum(sizes) / len(sizes)), min(sizes) // (uses + 1))
    return [max(1, each)] * len(sizes)


def refuse_misfit(config: Config, *, all_rows: bool) -> None:
    """Refuse a way of holding out rows that the other keys rule out."""
    if n_is_a_budget(config) and config.population == "test":
        raise InputError(
            f"held-out={config.held_out} certifies on the clients' own rows. Leave population out."
        )
    if config.time_column and config.partition == "dirichlet":
        raise InputError("time-column does not go with partition=dirichlet. Use dirichlet-split.")
    disjoint = config.schedule == "shards" and config.passes == 1 and not all_rows
    if config.held_out == "checkpoint" and not (disjoint and config.R > 1):
        raise InputError(
            "held-out=checkpoint needs two or more rounds on disjoint shards that are used once. "
            "Leave out schedule, passes and solver, or set held-out=plan."
        )
    if config.held_out == "checkpoint" and (config.time_column or config.drift):
        raise InputError(
            "held-out=checkpoint cannot certify rows that follow time. Leave one of the two out."
        )


def checkpoint_round(R: int, rows: Sequence[int]) -> int:
    """Return the round after which about as many rows are left as `plan` would hold out."""
    return max(1, R - max(1, round(R * planned_share(sum(rows)))))


def require_later_shards(plan: Plan, conditions: Conditions) -> None:
    """Refuse a checkpoint that some client could not score on rows that are new to it."""
    if conditions.history.same_data:
        raise InputError(
            "held-out=checkpoint would score the first model on rows that it has trained on. Set "
            "held-out=plan."
        )
    shards, _, seen = plan.shards_in(plan.run.checkpoint + 1)
    if not np.all((np.array(seen) > 0) & (np.array(seen) < shards)):
        raise InputError(
            f"held-out=checkpoint needs every client to train both before and after round "
            f"{plan.run.checkpoint}. Raise per-round or R, or set held-out=plan."
        )
