"""Cutting a client's rows into shards, and into the sets that a model is scored on.

Positions count within the client's own training rows.
"""

from typing import TypeVar

import numpy as np

from clients.data.split.dealing import ClientRows
from clients.protocol.arrays import Array
from clients.protocol.run import RowSet, Run
from clients.protocol.seeds import step_batches

Count = TypeVar("Count", int, Array)


def row_sets(
    run: Run, client: str, dealt: ClientRows, shards: int, shard: int, seen: int
) -> dict[RowSet, Array]:
    """Return a client's rows in each set that the run is scored on.

    Of its `shards`, it has trained on `seen`, and now trains on `shard` (-1: on none).
    """
    n = len(dealt.train)
    trained = dealt.train[_seen_positions(run, client, n, seen, shards)]
    # A checkpoint is scored on the shards that come after it.
    held = dealt.train[len(trained) :] if run.checkpoint and n else dealt.held
    sets = {RowSet.TRAINED: trained, RowSet.HELD_OUT: held}
    if RowSet.VALIDATION in run.row_sets:
        sets[RowSet.VALIDATION] = dealt.validation
    if RowSet.NEXT in run.row_sets:
        trains_next = shard >= 0
        sets[RowSet.NEXT] = (
            dealt.train[shard_positions(n, shard, shards)] if trains_next else held[:0]
        )
        sets[RowSet.LATEST] = held if trains_next else held[:0]
    return sets


def shard_start(rows: Count, shard: Count, shards: Count) -> Count:
    """Return where a shard starts. Shards differ by at most one row."""
    return rows * shard // shards


def shard_positions(rows: int, shard: int, shards: int) -> Array:
    """Return the positions in one shard."""
    return np.arange(shard_start(rows, shard, shards), shard_start(rows, shard + 1, shards))


def step_positions(
    run: Run, client: str, rows: int, shard: int, shards: int
) -> tuple[Array, list[Array], int]:
    """Return one round of the `steps` schedule: positions, batches among them, first step."""
    first, stop = (run.training.steps * edge // shards for edge in (shard, shard + 1))
    batches = step_batches(run, client, rows, first, stop)
    positions = np.unique(np.concatenate(batches))
    return positions, [np.searchsorted(positions, batch) for batch in batches], first


def _seen_positions(run: Run, client: str, rows: int, seen: int, shards: int) -> Array | slice:
    """Return the positions that the first `seen` shards have trained on."""
    if not run.training.steps or seen == 0:
        return slice(shard_start(rows, seen, shards))
    taken = run.training.steps * seen // shards
    if taken * run.training.batch_size >= rows:
        return slice(rows)
    return np.sort(np.concatenate(step_batches(run, client, rows, 0, taken)))
