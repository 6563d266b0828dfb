"""Who trains in a run whose rounds are not all planned ahead."""

import reprlib
from collections.abc import Sequence

import numpy as np

from clients.protocol.algorithm import Algorithm, Draw
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError
from clients.protocol.messages import NO_SHARD
from clients.protocol.seeds import Purpose, stream
from strategies.schedule import Plan


def shards_in(
    plan: Plan, algorithm: Algorithm, state: Arrays, visits: Array, round_: int
) -> tuple[Array | int, Array, Array]:
    """Return what `Plan.shards_in` does, given how often each client has trained so far.

    A client that has missed rounds goes on with its next shard, so it skips no rows.
    """
    shards, planned, _ = plan.shards_in(round_)
    trains = np.broadcast_to(planned != NO_SHARD, len(plan.clients))
    if round_ <= plan.run.rounds:
        draw = _draw(plan, Purpose.SELECTION, round_, np.flatnonzero(trains))
        trains = _marks(algorithm.select(state, draw), draw, "The strategy's `select`")
    return shards, np.where(trains, visits % shards, NO_SHARD), np.minimum(visits, shards)


def _stream(plan: Plan, purpose: Purpose, round_: int = 0) -> np.random.Generator:
    return stream(plan.run.deal.seed, purpose, plan.run.trial, round=round_)


def _draw(plan: Plan, purpose: Purpose, round_: int, drawn: Array) -> Draw:
    return Draw(round_, plan.clients, np.array(plan.rows), drawn, _stream(plan, purpose, round_))


def _marks(picked: Sequence[int] | Array, draw: Draw, hook: str) -> Array:
    """Mark the clients that a hook has picked, [K]."""
    positions, everyone = np.asarray(picked), np.arange(len(draw.names))
    if positions.ndim == 1 and (positions.dtype.kind in "iu" or not positions.size):
        marks = np.isin(everyone, positions)
        if marks.sum() == len(positions):
            return marks
    raise InputError(
        f"{hook} returned {reprlib.repr(picked)}. Return a list of different positions in "
        f"draw.names, from 0 to {everyone[-1]}."
    )
