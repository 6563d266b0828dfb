"""Cutting a client's rows into shards, and into the sets that a model is scored on.

Positions count within the client's own training rows.
"""

from typing import TypeVar

import numpy as np

from clients.data.split.dealing import ClientRows
from clients.protocol.arrays import Array
from clients.protocol.messages import NO_SHARD
from clients.protocol.run import RowSet, Run
from clients.protocol.seeds import step_batches

Count = TypeVar("Count", int, Array)


def row_sets(
    run: Run, client: str, dealt: ClientRows, shards: int, shard: int, seen: int
) -> dict[RowSet, Array]:
    """Return a client's rows in each set that a run can be scored on.

    Of its `shards`, the client has trained on `seen`, and now trains on `shard`.
    """
    n = len(dealt.train)
    if not n:
        return {RowSet.UNSEEN: dealt.held}
    trained = dealt.train[_seen_positions(run, client, n, seen, shards)]
    # A checkpoint is scored on the shards that come after it.
    held = dealt.train[len(trained) :] if run.checkpoint else dealt.held
    sets = {RowSet.TRAINED: trained, RowSet.HELD_OUT: held, RowSet.VALIDATION: dealt.validation}
    if run.deal.in_time and shard != NO_SHARD:
        sets |= {RowSet.NEXT: dealt.train[shard_positions(n, shard, shards)], RowSet.LATEST: held}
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
