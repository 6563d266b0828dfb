"""The source of every random draw, so that a repeated message gets the same reply."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import lru_cache
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.run import Run


class Purpose(IntEnum):
    """What a draw is for. The numbers are part of every stored result: never change one."""

    FEATURES = 0
    DEAL = 1
    CLIENTS = 2
    BATCHES = 3
    START = 4
    UPDATE_NOISE = 5
    INPUT_NOISE = 6
    RESERVE = 7
    SCHEDULE = 8
    OPTIMUM = 9
    LABEL_NOISE = 10
    TEST_DEAL = 11
    SERVER = 12
    SELECTION = 13
    FAULTY = 14
    ABSENCE = 15


@lru_cache(maxsize=1 << 16)
def _client_key(client: str) -> int:
    # From the name, not an index: a site does not know which other sites there are. The top bit
    # keeps the key at two words, so that no two spawn keys run together.
    return int.from_bytes(blake2b(client.encode(), digest_size=8).digest()) | 1 << 63


def stream(
    seed: int, purpose: Purpose, trial: int = 0, repeat: int = 0, client: str = "", round: int = 0
) -> np.random.Generator:
    """Return the generator for one purpose."""
    key = (int(purpose), trial, repeat, _client_key(client), round)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@lru_cache(maxsize=1 << 15)
def _batch_seeds(seed: int, trial: int, client: str, block: int) -> Array:
    return stream(seed, Purpose.BATCHES, trial, 0, client, block).integers(1 << 63, size=64)


def batch_seed(run: Run, client: str, round: int) -> int:
    """Return the seed of a client's local training in one round.

    Seeds are drawn 64 rounds at a time, since a `SeedSequence` costs as much as a small shard.
    """
    return int(_batch_seeds(run.training.seed, run.trial, client, round // 64)[round % 64])


def step_batches(run: Run, client: str, rows: int, first: int, stop: int) -> list[Array]:
    """Return the positions in each of a client's steps `first` to `stop` - 1.

    Under the `steps` schedule a client goes through reshuffled epochs of all its rows, so a
    batch depends on the step's number and not on where the rounds are cut.
    """
    size = run.training.batch_size
    per_epoch = -(-rows // size)
    batches = []
    for epoch in range(first // per_epoch, -(-stop // per_epoch)):
        rng = stream(run.training.seed, Purpose.SCHEDULE, run.trial, 0, client, epoch)
        order = rng.permutation(rows)
        offset = epoch * per_epoch
        for step in range(max(first - offset, 0), min(stop - offset, per_epoch)):
            batches.append(order[step * size : (step + 1) * size])
    return batches


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators that other people's code draws from, and put them back after."""
    torch, numpy = sys.modules.get("torch"), cast("Any", np.random)
    python_state, numpy_state = random.getstate(), numpy.get_state()
    random.seed(seed)
    numpy.seed(seed)
    try:
        with torch.random.fork_rng([]) if torch else nullcontext():
            if torch:
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        numpy.set_state(numpy_state)
