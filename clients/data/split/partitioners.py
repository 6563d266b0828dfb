"""Dividing all of a pool's rows among the clients, through flwr-datasets' partitioners."""

import warnings
from typing import Any

import numpy as np

from clients.data.caches import Cache
from clients.data.split.pool import Pool
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.run import Partition, dealt_names
from clients.protocol.seeds import Purpose, stream

ROW = "fedgen_row"
FEWEST_ROWS = 10
"""No client gets fewer, as in NIID-Bench (Li et al., ICDE 2022)."""
_FIRST_TRIALS_DRAWS = 10
_MOST_DRAWS = 1000
_KEPT_ROWS = 20_000_000
_splits: Cache[list[Array]] = Cache(lambda parts: sum(map(len, parts)))


def split_rows(pool: Pool, deal: Partition, trial: int) -> dict[str, Array]:
    """Return the rows of each client and of each unseen one, by its name and in a random order."""
    # A split takes a fraction of a second, and settings that differ in other keys share it.
    what = (deal.seed, deal.partition, deal.K, deal.unseen, deal.alpha, deal.classes_per_client)
    key = (pool.dataset.fingerprint, pool.classes, len(pool.train), *what, trial)
    names = dealt_names(deal.K) + dealt_names(deal.unseen, unseen=True)
    parts = _splits.get(key, lambda: _split(pool, deal, trial), _KEPT_ROWS)
    return dict(zip(names, parts, strict=True))


def _split(pool: Pool, deal: Partition, trial: int) -> list[Array]:
    rng, count = stream(deal.seed, Purpose.DEAL, trial), deal.K + deal.unseen
    order = rng.permutation(pool.train)
    if deal.partition.endswith(".npy"):
        parts = _stored_parts(deal.partition, order, count, len(pool.y) - pool.dataset.test_rows)
        return [rng.permutation(rows) for rows in parts]
    if len(order) < count * max(FEWEST_ROWS, deal.classes_per_client):
        raise InputError(
            f"partition={deal.partition!r} gives each client at least {FEWEST_ROWS} rows, and one "
            f"from each of its shards. {len(order):,} rows are too few for {count} clients. "
            "Lower K."
        )
    import datasets

    table = datasets.Dataset.from_dict({ROW: order, "label": pool.y[order]}).with_format("arrow")
    # Once the first trial has shown that some draws succeed, later ones draw until they do.
    for _ in range(_MOST_DRAWS if trial else _FIRST_TRIALS_DRAWS):
        partitioner = _partitioner(deal, count, len(order), rng)
        partitioner.dataset = table
        try:
            with warnings.catch_warnings(action="ignore"):  # of each draw that it repeats
                return [rng.permutation(rows) for rows in parts_of(partitioner)]
        except ValueError:  # how it says that some client got too few rows
            continue
    raise InputError(
        f"partition={deal.partition!r} with K={deal.K} and alpha={deal.alpha:g} keeps leaving some "
        f"client with fewer than {FEWEST_ROWS} rows. Lower K, or raise alpha."
    )


def parts_of(partitioner: Any) -> list[Array]:
    """Return the column `ROW` of each of a partitioner's partitions."""
    parts = map(partitioner.load_partition, range(partitioner.num_partitions))
    return [np.asarray(part.select_columns(ROW).with_format("arrow")[:][ROW]) for part in parts]


def _partitioner(deal: Partition, count: int, rows: int, rng: np.random.Generator) -> Any:
    from flwr_datasets.partitioner import DirichletPartitioner, ShardPartitioner, SizePartitioner

    seed = int(rng.integers(1 << 62))
    if deal.partition == "dirichlet-split":
        return DirichletPartitioner(count, "label", deal.alpha, FEWEST_ROWS, seed=seed)
    if deal.partition == "classes":
        return ShardPartitioner(count, "label", deal.classes_per_client, seed=seed)
    shares = rng.dirichlet(np.full(count, deal.alpha))
    sizes = FEWEST_ROWS + rng.multinomial(rows - count * FEWEST_ROWS, shares)
    return SizePartitioner(sizes.tolist())


def _stored_parts(path: str, in_use: Array, count: int, rows: int) -> list[Array]:
    """Read [2, entries]: a partition's number, and one of its rows in the training split."""
    try:
        numbers, members = np.load(path, allow_pickle=False)
    except (OSError, ValueError):
        raise InputError(
            f"partition={path!r} cannot be read. Put it back, or give the Partitioner again."
        ) from None
    if count > numbers.max() + 1 or members.max() >= rows:
        raise InputError(
            f"The Partitioner made {numbers.max() + 1} partitions, and K and unseen ask for "
            f"{count}; or it was made for other data. Leave K out, and give it again."
        )
    kept = np.isin(members, in_use)
    return [members[kept & (numbers == number)] for number in range(count)]
