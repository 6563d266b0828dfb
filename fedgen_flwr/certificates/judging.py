"""Asking every certificate what it wants of a run, and what it makes of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from clients.protocol.data import Repeats
from clients.protocol.run import RowSet
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.base import Certificate, Granted, Verdict, Verdicts, Withheld
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.certificates.holdout import Checkpoint, Holdout
from fedgen_flwr.certificates.linear import LinearPacBayes
from fedgen_flwr.certificates.new_client import NewClient
from fedgen_flwr.certificates.noisy_updates import NoisyUpdates
from fedgen_flwr.config.setting import UNKNOWN_HISTORY, Setting
from strategies.schedule import Plan

CERTIFICATES = (LinearPacBayes(), NoisyUpdates(), Holdout(), Checkpoint(), NewClient())


def with_evidence(setting: Setting, plan: Plan) -> Plan:
    """Return the plan with all that the run must collect for its certificates."""
    for certificate in CERTIFICATES:
        if setting.config.certificates and certificate.applies(setting, plan):
            plan = certificate.with_needs(setting, plan)
    return plan


def certify(
    runs: Mapping[int, Entry], delta: float, describe: Callable[[About], str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the certificates of these numbered runs, and those withheld."""
    verdicts = {number: _verdicts(run) for number, run in runs.items()}
    figures = {number: run.figures for number, run in runs.items()}
    return as_tables(verdicts, delta, figures, describe)


def _verdicts(run: Entry) -> Verdicts:
    if reason := _obstacle_to_all(run):
        yield Withheld("all", reason)
        return
    setting = run.setting
    for certificate in CERTIFICATES:
        if certificate.applies(setting, run.plan):
            for verdict in certificate.judge(run):
                yield _in_its_study(verdict, run, certificate)
    reason = setting.beyond_theory
    if setting.config.group_column:
        reason = "they need independent training rows, and the rows of a group are not"
    if reason and (setting.model.scores_margins or setting.config.update_noise):
        yield Withheld("the bounds from the training rows", reason)


def as_tables(
    verdicts: Mapping[int, Verdicts],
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


def with_repeats(verdict: Verdict, repeats: Repeats) -> Verdict:
    """Say of a bound that it is about distinct rows, if copies were left out."""
    if isinstance(verdict, Withheld) or not repeats.copies:
        return verdict
    return replace(verdict, about=replace(verdict.about, distinct=True))


def _in_its_study(verdict: Verdict, run: Entry, certificate: Certificate) -> Verdict:
    """Allow for the pick of `tune`, for clients that were never drawn, and for repeated rows."""
    if isinstance(verdict, Withheld):
        return verdict
    setting, evidence = run.setting, verdict.evidence
    if certificate.uses_training_rows and setting.candidates > 1:
        if evidence.method == "fixed":
            return Withheld(verdict.name, "it cannot allow for the choice that tune made")
        # With an equal share of delta for each candidate, it holds whichever is picked.
        evidence = replace(evidence, complexity=evidence.complexity + math.log(setting.candidates))
    rows = RowSet.TRAINED if certificate.uses_training_rows else RowSet.HELD_OUT
    column = setting.config.group_column
    about = replace(
        verdict.about,
        drawn_only=not run.clients(rows).all(),
        group_column=column,
        groups_may_overlap=bool(column and setting.repeats.shared_groups),
    )
    return with_repeats(Granted(verdict.name, evidence, about), setting.repeats)


def shared_identifier(repeats: Repeats) -> str:
    """Return why a repeated identifier rules out every bound, or ''."""
    if not repeats.identifier:
        return ""
    return (
        f"rows that share a value of {repeats.identifier!r} do not seem to be independent. Name "
        "that column with group-column, or if they are, say so with independent-rows=true"
    )


def _obstacle_to_all(run: Entry) -> str:
    config, history, repeats = run.config, run.setting.history, run.setting.repeats
    if config.holds_nothing_out:
        return "held-out=0 leaves no rows that are new to the model"
    if config.follows_time:
        return (
            "the rows follow time, and every bound assumes that their distribution stays the same"
        )
    if not (run.plan.run.task.classes or config.error_tolerance):
        return (
            "the squared error is unbounded. With error-tolerance=X, the share of errors above X "
            "is certified"
        )
    if reason := shared_identifier(repeats):
        return reason
    if repeats.are_kept:
        return "copies of a row may be both trained on and held out. Remove them from the file"
    if run.progress.lost:
        return "clients were dropped, so the risks cover another federation than was asked for"
    return UNKNOWN_HISTORY if history.unknown and history.brings_scaling else ""
