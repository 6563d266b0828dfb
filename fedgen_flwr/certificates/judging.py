"""Asking every certificate what it wants of a run, and what it makes of it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from clients.protocol.rules import Rules
from clients.protocol.specs import Repeats, Wanted
from fedgen_flwr.certificates.base import (
    UNKNOWN_HISTORY,
    Conditions,
    FinishedRun,
    Granted,
    Withheld,
)
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.certificates.holdout import Checkpoint, Holdout
from fedgen_flwr.certificates.linear import LinearPacBayes
from fedgen_flwr.certificates.new_client import NewClient
from fedgen_flwr.certificates.noisy_updates import NoisyUpdates
from strategies.schedule import Plan

CERTIFICATES = (LinearPacBayes(), NoisyUpdates(), Holdout(), Checkpoint(), NewClient())


def evidence_wanted(conditions: Conditions, plan: Plan) -> Wanted:
    """Return all that a run must collect for its certificates."""
    wanted = Wanted()
    for certificate in CERTIFICATES if conditions.config.certificates else ():
        if certificate.applies(plan):
            wanted |= certificate.wants(conditions, plan)
    return wanted


def certify(runs: Mapping[int, FinishedRun], delta: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the certificates of these numbered runs, and those withheld."""
    verdicts: dict[int, list[Granted | Withheld]] = {}
    for number, run in runs.items():
        verdicts[number] = [Withheld("all", why)] if (why := _obstacle_to_all(run)) else []
    eligible = {number: run for number, run in runs.items() if not verdicts[number]}
    for certificate in CERTIFICATES:
        own = {number: run for number, run in eligible.items() if certificate.applies(run.plan)}
        for number, found in zip(own, certificate.judge_all([*own.values()]), strict=True):
            run, split = own[number], "train" if certificate.uses_training_rows else "held"
            candidates = run.conditions.candidates if certificate.uses_training_rows else 1
            verdicts[number] += [_scoped(_for_any_of(candidates, v), run, split) for v in found]
    return as_tables(verdicts, delta, {number: _guessing(run) for number, run in runs.items()})


def _guessing(run: FinishedRun) -> float:
    """Return the risk of a constant guess. A checkpoint of format 1 does not have it."""
    classes = run.plan.run.task.classes
    return run.progress.history[-1].get("guess_risk", 1 - 1 / classes) if classes else 1


def as_tables(
    verdicts: Mapping[int, Iterable[Granted | Withheld]],
    delta: float,
    guessing: Mapping[int, float],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the bounds of these numbered runs, and those withheld.

    `guessing` has each run's risk of a constant guess. A bound that is no lower is vacuous.
    """
    granted, withheld = [], []
    for number, verdict in ((n, one) for n, own in verdicts.items() for one in own):
        row = {"run": number, "name": verdict.name}
        if isinstance(verdict, Withheld):
            withheld.append(row | {"reason": verdict.reason})
        else:
            confidence = np.nan if verdict.in_expectation else 1 - delta
            row |= {"confidence": confidence, "certifies": verdict.certifies}
            granted.append(row | vars(verdict.evidence))
    table = pd.DataFrame(granted)
    if granted:
        table.insert(2, "value", values(table, delta))
        table.insert(5, "vacuous", table["value"] >= table["run"].map(guessing))
    return table, pd.DataFrame(withheld)


def _for_any_of(candidates: int, verdict: Granted | Withheld) -> Granted | Withheld:
    """Make a bound hold whichever candidate is picked, by giving each an equal share of delta."""
    if candidates == 1 or isinstance(verdict, Withheld):
        return verdict
    if verdict.evidence.method == "fixed":
        return Withheld(verdict.name, "it cannot allow for the choice that tune made")
    complexity = verdict.evidence.complexity + math.log(candidates)
    return replace(verdict, evidence=replace(verdict.evidence, complexity=complexity))


def _scoped(verdict: Granted | Withheld, run: FinishedRun, split: str) -> Granted | Withheld:
    """Say where a bound is about fewer clients, or other rows, than the study has."""
    if isinstance(verdict, Withheld):
        return verdict
    repeats = run.conditions.repeats
    what = with_repeats(verdict.certifies, repeats, run.conditions.config.edition)
    if not run.clients(split).all():
        what = f"for the clients that were drawn: {what}"
    return replace(verdict, certifies=what)


def with_repeats(certifies: str, repeats: Repeats, edition: Rules) -> str:
    """Return what a bound is about, given the signs that rows are not independent."""
    if repeats == Repeats():
        return certifies
    if edition.guards_against_repeats:
        return f"on distinct rows: {certifies}"
    return f"{certifies}, if the rows are independent, which a warning puts in doubt"


def shared_identifier(repeats: Repeats, edition: Rules) -> str:
    """Return why a repeated identifier rules out every bound, or ''."""
    if not (repeats.identifier and edition.guards_against_repeats):
        return ""
    return (
        f"rows that share a value of {repeats.identifier!r} do not seem to be independent. If they "
        "are, say so with independent-rows=true"
    )


def _obstacle_to_all(run: FinishedRun) -> str:
    history = run.conditions.history
    if run.plan.run.deal.in_time:
        return (
            "the rows follow time, and every bound assumes that their distribution stays the same"
        )
    if not (run.plan.run.task.classes or run.plan.run.tolerance):
        return (
            "the squared error is unbounded. With error-tolerance=X, the share of errors above X "
            "is certified"
        )
    if reason := shared_identifier(run.conditions.repeats, run.conditions.config.edition):
        return reason
    if run.progress.lost:
        return "clients were dropped, so the risks cover another federation than was asked for"
    return UNKNOWN_HISTORY if history.unknown and history.brings_scaling else ""
