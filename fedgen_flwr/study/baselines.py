"""Runs that a study makes beside its own, to compare with. To the round they are like any other."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.model import Layout, Training
from clients.protocol.run import Plugin
from clients.release import UPDATE_STEPS
from fedgen_flwr.config.catalogue import reference
from fedgen_flwr.config.keys import Config
from strategies.progress import RunProgress
from strategies.schedule import Plan

CONTRACTION = "contraction"
CONTRACTION_TRIALS = 10


def beside(plan: Plan, config: Config, *, simulated: bool) -> Iterator[tuple[str, Plan | None]]:
    """Yield the kind and the plan of each. None holds a place, so that no run's number shifts."""
    if config.baselines:
        yield from _baselines(plan, simulated=simulated)
    if config.contraction:
        for one in _contraction_pair(plan):
            yield CONTRACTION, (one if plan.run.trial < CONTRACTION_TRIALS else None)


def _baselines(plan: Plan, *, simulated: bool) -> Iterator[tuple[str, Plan | None]]:
    """Yield the run's local training by each client alone, and by one client with all the rows.

    They are left out where a client has too few rows for R shards.
    """
    turned_off = {name: getattr(Training, name) for name in UPDATE_STEPS}
    training = replace(plan.run.training, **turned_off)
    plain = replace(plan, unseen=(), per_round=0, evaluate_at=frozenset(), order="side by side")
    plain = plain.with_run(training=training, personaliser=None, fault=None, faulty=())
    if plan.algorithm.key == "strategy":  # an exact solver stays, as it is the training itself
        averaging = Plugin("strategy", reference("strategy", "fedavg"))
        plain = replace(plain, algorithm=averaging).with_run(algorithm=None)
    possible = training.steps or plan.all_rows or min(plan.rows) >= plan.R
    for name, rows in zip(plan.clients, plan.rows, strict=True):
        yield "alone", (replace(plain, clients=(name,), rows=(rows,)) if possible else None)
    if simulated and not training.steps:
        yield "pooled", (replace(plain, order="as one") if possible else None)


def _contraction_pair(plan: Plan) -> Iterator[Plan]:
    """Yield two runs on the same batches from different random unit vectors."""
    training = replace(plan.run.training, init="sphere", update_noise=0.0)
    every_round = tuple(range(plan.run.rounds + 1))
    plan = replace(plan, unseen=(), evaluate_at=frozenset(), kept_rounds=every_round)
    for repeat in (0, 1):
        yield plan.with_run(training=training, repeat=repeat)


def contractions(first: RunProgress, second: RunProgress, layout: Layout) -> Array:
    """Return, round by round, the factor by which the distance between such a pair shrank."""
    kept = [round_ for round_ in first.kept_models if round_ in second.kept_models]
    gaps = np.array([first.kept_models[at].astype(float) - second.kept_models[at] for at in kept])
    distances = np.linalg.norm(gaps[:, layout.part("weights")], axis=1)
    apart = distances[:-1] > 0
    return np.asarray(distances[1:][apart] / distances[:-1][apart])
