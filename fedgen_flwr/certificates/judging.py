"""Asking every certificate what it wants of a run, and what it makes of it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from clients.protocol.data import Repeats
from clients.protocol.run import RowSet
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.base import Certificate, Granted, Withheld
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.certificates.holdout import Checkpoint, Holdout
from fedgen_flwr.certificates.linear import LinearPacBayes
from fedgen_flwr.certificates.new_client import NewClient
from fedgen_flwr.certificates.noisy_updates import NoisyUpdates
from fedgen_flwr.config.setting import UNKNOWN_HISTORY, Setting
from strategies.schedule import Plan

CERTIFICATES = (LinearPacBayes(), NoisyUpdates(), Holdout(), Checkpoint(), NewClient())


def _applies(certificate: Certificate, setting: Setting, plan: Plan) -> bool:
    return certificate.applies(plan) and (
        certificate.takes_groups or not setting.config.group_column
    )


def with_evidence(setting: Setting, plan: Plan) -> Plan:
    """Return the plan with all that the run must collect for its certificates."""
    for certificate in CERTIFICATES:
        if setting.config.certificates and _applies(certificate, setting, plan):
            plan = certificate.with_needs(setting, plan)
    return plan


def certify(
    runs: Mapping[int, Entry], delta: float, describe: Callable[[About], str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the certificates of these numbered runs, and those withheld."""
    verdicts: dict[int, list[Granted | Withheld]] = {}
    for number, run in runs.items():
        why = _obstacle_to_all(run)
        verdicts[number] = [Withheld("all", why)] if why else []
    eligible = {number: run for number, run in runs.items() if not verdicts[number]}
    for certificate in CERTIFICATES:
        own = {
            number: run
            for number, run in eligible.items()
            if _applies(certificate, run.setting, run.plan)
        }
        for number, found in zip(own, certificate.judge_all([*own.values()]), strict=True):
            verdicts[number] += [_in_its_study(one, own[number], certificate) for one in found]
    for number, run in eligible.items():
        config = run.setting.config
        if config.group_column and (run.setting.model.scores_margins or config.update_noise):
            reason = "they need independent training rows, and the rows of a group are not"
            verdicts[number].append(Withheld("the bounds from the training rows", reason))
    figures = {number: run.progress.history[-1] for number, run in runs.items()}
    return as_tables(verdicts, delta, figures, describe)


def as_tables(
    verdicts: Mapping[int, Iterable[Granted | Withheld]],
    delta: float,
    figures: Mapping[int, Mapping[str, float]],
    describe: Callable[[About], str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the bounds of these numbered runs, and those withheld.

    `figures` has each run's risks of a constant guess. A bound that is no lower is vacuous.
    """
    granted, withheld, guesses = [], [], []
    for number, verdict in ((n, one) for n, own in verdicts.items() for one in own):
        row = {"run": number, "name": verdict.name}
        if isinstance(verdict, Withheld):
            withheld.append(row | {"reason": verdict.reason})
        else:
            confidence = np.nan if verdict.about.quantity == "expected gap" else 1 - delta
            row |= {"confidence": confidence, "certifies": describe(verdict.about)}
            granted.append(row | vars(verdict.evidence) | verdict.about.columns())
            guesses.append(figures[number].get(verdict.about.guess_column, 1))
    table = pd.DataFrame(granted)
    if granted:
        table.insert(2, "value", values(table, delta))
        table.insert(5, "vacuous", table["value"] >= guesses)
    return table, pd.DataFrame(withheld)


def _for_any_of(candidates: int, verdict: Granted | Withheld) -> Granted | Withheld:
    """Make a bound hold whichever candidate is picked, by giving each an equal share of delta."""
    if candidates == 1 or isinstance(verdict, Withheld):
        return verdict
    if verdict.evidence.method == "fixed":
        return Withheld(verdict.name, "it cannot allow for the choice that tune made")
    complexity = verdict.evidence.complexity + math.log(candidates)
    return replace(verdict, evidence=replace(verdict.evidence, complexity=complexity))


def with_repeats(verdict: Granted | Withheld, repeats: Repeats) -> Granted | Withheld:
    """Say of a bound that it is about distinct rows, if copies were left out."""
    if isinstance(verdict, Withheld) or not repeats.copies:
        return verdict
    return replace(verdict, about=replace(verdict.about, distinct=True))


def _in_its_study(
    verdict: Granted | Withheld, run: Entry, certificate: Certificate
) -> Granted | Withheld:
    """Allow for the pick of `tune`, for clients that were never drawn, and for repeated rows."""
    setting, rows = run.setting, RowSet.HELD_OUT
    if certificate.uses_training_rows:
        verdict, rows = _for_any_of(setting.candidates, verdict), RowSet.TRAINED
    if isinstance(verdict, Granted) and not run.clients(rows).all():
        verdict = replace(verdict, about=replace(verdict.about, drawn_only=True))
    if isinstance(verdict, Granted) and (column := setting.config.group_column):
        overlap = bool(setting.repeats.shared_groups)
        about = replace(verdict.about, group_column=column, groups_may_overlap=overlap)
        verdict = replace(verdict, about=about)
    return with_repeats(verdict, setting.repeats)


def shared_identifier(repeats: Repeats) -> str:
    """Return why a repeated identifier rules out every bound, or ''."""
    if not repeats.identifier:
        return ""
    return (
        f"rows that share a value of {repeats.identifier!r} do not seem to be independent. Name "
        "that column with group-column, or if they are, say so with independent-rows=true"
    )


def _obstacle_to_all(run: Entry) -> str:
    history = run.setting.history
    if run.plan.run.deal.trains_on_slice:
        return "held-out=0 leaves no rows that are new to the model"
    if run.plan.run.deal.in_time:
        return (
            "the rows follow time, and every bound assumes that their distribution stays the same"
        )
    if not (run.plan.run.task.classes or run.setting.config.error_tolerance):
        return (
            "the squared error is unbounded. With error-tolerance=X, the share of errors above X "
            "is certified"
        )
    if reason := shared_identifier(run.setting.repeats):
        return reason
    if run.setting.repeats.are_kept:
        return "copies of a row may be both trained on and held out. Remove them from the file"
    if run.progress.lost:
        return "clients were dropped, so the risks cover another federation than was asked for"
    return UNKNOWN_HISTORY if history.unknown and history.brings_scaling else ""
