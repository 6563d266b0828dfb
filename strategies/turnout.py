"""Who trains in a run whose algorithm selects clients, or whose faulty clients may be absent."""

import reprlib
from collections.abc import Sequence
from itertools import compress

import numpy as np

from clients.protocol.algorithm import Algorithm, Draw
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError
from clients.protocol.fault import Fault
from clients.protocol.messages import NO_SHARD
from clients.protocol.plugins import build
from clients.protocol.run import Plugin
from clients.protocol.seeds import Purpose, stream
from strategies.schedule import Plan


def with_fault(plan: Plan, fault: Plugin, count: int) -> Plan:
    """Return the plan with faulty clients. A trial's are the same under every fault.

    Those at a smaller count are among those at a larger one, so that differences are paired.
    """
    order = _stream(plan, Purpose.FAULTY).permutation(len(plan.clients))
    draw = _draw(plan, Purpose.ABSENCE, 0, np.sort(order[:count]))
    marks = _marks(build(fault, Fault).choose(draw), draw, "The fault's `choose`")
    if marks.sum() != count:
        raise InputError(
            f"The fault's `choose` returned {marks.sum()} clients, and the key faulty means "
            f"{count}. Return as many as draw.drawn has, or change faulty."
        )
    return plan.with_run(fault=fault, faulty=tuple(compress(plan.clients, marks)))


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
        trains &= ~_absent(plan, round_, np.flatnonzero(trains))
    return shards, np.where(trains, visits % shards, NO_SHARD), np.minimum(visits, shards)


def _absent(plan: Plan, round_: int, picked: Array) -> Array:
    """Mark the clients that miss a round, [K]."""
    if not plan.run.fault:
        return np.zeros(len(plan.clients), bool)
    draw = _draw(plan, Purpose.ABSENCE, round_, picked)
    luck = draw.rng.random(len(plan.clients))
    chance = np.array(build(plan.run.fault, Fault).chance_of_absence(draw), float)
    if chance.shape not in ((), luck.shape) or not np.all((chance >= 0) & (chance <= 1)):
        raise InputError(
            f"The fault's `chance_of_absence` returned {reprlib.repr(chance.tolist())}. Return a "
            "number from 0 to 1, or one for each client."
        )
    return np.isin(plan.clients, plan.run.faulty) & (luck < chance)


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
