"""The key `held-out`: how many of a client's rows train, and which are scored."""

from collections.abc import Sequence

from clients.protocol.errors import InputError
from fedgen_flwr.bounds.planning import planned_share
from fedgen_flwr.config.keys import Config

_VALIDATION_SHARE = 0.2
_MOST_COSTLY_ROWS = 10_000


def most_spare_rows(config: Config, rows: int) -> int | None:
    """Return how many of the data's `rows` a client may use beside its n; None for any number."""
    if not (config.n and config.other_uses):
        return None
    if config.holds_out_a_count:
        return config.other_uses * (int(config.held_out) // config.K)
    is_costly = not (config.family.is_light or config.family.gets_baselines)
    most = config.other_uses * max(_MOST_COSTLY_ROWS // config.K, 1)
    are_more = rows > config.K * (config.n + most)
    return most if is_costly and are_more and not config.follows_time else None


def training_rows(sizes: Sequence[int], config: Config) -> tuple[int, ...]:
    """Return how many rows each of a run's clients trains on, given how many it has."""
    n, uses = config.n, config.other_uses
    if n and not config.n_is_a_budget:
        return (n,) * len(sizes)
    sizes = [n or size for size in sizes]
    if config.held_out == "plan":
        held = _planned(sizes, uses, by_size=config.weights == "size")
        return tuple(size - uses * count for size, count in zip(sizes, held, strict=True))
    if config.holds_out_a_count:
        each = int(config.held_out) // config.K
        return tuple(size - uses * max(min(each, size // (uses + 1)), 1) for size in sizes)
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


def checkpoint_round(R: int, rows: Sequence[int]) -> int:
    """Return the round after which about as many rows are left as `plan` would hold out."""
    return max(1, R - max(1, round(R * planned_share(sum(rows)))))
