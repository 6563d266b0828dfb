"""A finished stack as rows of the results tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from clients.protocol.data import SYNTHETIC
from clients.protocol.messages import ROWS, Setup
from clients.protocol.run import RowSet, TrainedRows
from clients.protocol.standard_errors import error_of_a_share
from clients.protocol.statistic import Figures
from fedgen_flwr.analysis import risks
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.judging import certify
from fedgen_flwr.report.claims import what_it_bounds
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.folder import Part, labelled
from fedgen_flwr.statistics import drift_risks
from fedgen_flwr.study.baselines import CONTRACTION, contractions
from fedgen_flwr.study.client_tables import (
    among_sound_clients,
    client_columns,
    client_rows,
    curve_rows,
)
from fedgen_flwr.study.observer import StackObserver
from fedgen_flwr.study.privacy import privacy_of
from strategies.data_summary import DataSummary
from strategies.progress import RunProgress
from strategies.stack import Stack

RISKS = ("empirical_risk", "population_risk", "generalization_error")


def to_part(
    entries: Sequence[Entry], stack: Stack, data_summary: DataSummary, observer: StackObserver
) -> Part:
    """Return the tables, models and model cards of a finished stack."""
    runs, config = stack.progress.runs, entries[0].config
    entries = [
        replace(
            entry,
            progress=runs[at],
            model=stack.progress.models[at],
            repeats=() if entry.plan.run.repeat else runs[at : at + config.repeats],
        )
        for at, entry in enumerate(entries)
    ]
    main = [entry for entry in entries if not (entry.extra or entry.progress.given_up)]
    finished = {entry.number: entry for entry in main if not entry.progress.failure}
    kept, keys = finished.values(), labels_of(entries)
    certified = finished if config.certificates and config.family.makes_predictions else {}
    certificates, withheld = certify(certified, config.delta, what_it_bounds)
    tables = {
        "runs": pd.DataFrame([_run_row(entry, observer) for entry in main]),
        "rounds": pd.DataFrame(
            [{"run": e.number, **row} for e in main for row in e.progress.history]
        ),
        "certificates": certificates,
        "clients": client_rows(main, data_summary),
        "baselines": client_rows(
            [entry for entry in entries if entry.extra not in ("", CONTRACTION)], data_summary
        ),
        "curves": curve_rows(main),
        "contraction": pd.DataFrame(_contraction_rows(entries)),
        "candidates": pd.DataFrame(
            [_candidate_row(entry) for entry in entries if entry.candidates]
        ),
    }
    if len(baselines := tables["baselines"]):
        kinds = {entry.number: entry.extra for entry in entries}
        baselines.insert(1, "baseline", baselines["run"].map(kinds))
    joined = {name: labelled(keys, table) for name, table in tables.items() if len(table)}
    if len(withheld):
        joined["withheld"] = withheld
    models, last_models = stack.progress.models[[e.number in finished for e in entries]], None
    if any(entry.plan.run.checkpoint for entry in kept):
        last_models = models
        models = np.array([_checkpoint(entry) for entry in kept])
    return Part(
        runs=tuple(entry.number for entry in entries),
        tables=joined,
        modelled=tuple(finished),
        models=models,
        last_models=last_models,
        cards=tuple(_card(entry, stack.setup) for entry in kept),
    )


def _checkpoint(entry: Entry) -> Array:
    """Return the model that a run's figures are about."""
    return entry.progress.kept_models.get(str(entry.plan.run.checkpoint), entry.model)


def _contraction_rows(entries: Sequence[Entry]) -> Iterator[dict[str, float]]:
    for before, entry in pairwise(entries):
        if entry.extra == CONTRACTION and entry.plan.run.repeat == 1:
            q = contractions(before.progress, entry.progress, entry.setting.model.layout)
            if len(q):
                yield {"run": entry.number, "q_mean": q.mean(), "q_max": q.max()}


def labels_of(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return the columns with which every table begins."""
    return pd.DataFrame([keys_of_run(entry) for entry in entries])


def latest_rounds(
    entries: Sequence[Entry], stack: Stack
) -> Iterator[tuple[Entry, dict[str, float]]]:
    """Yield each of the study's own runs that the latest exchange has scored, with its figures."""
    for entry, run in zip(entries, stack.progress.runs, strict=True):
        is_new = run.history and run.history[-1]["round"] == stack.progress.exchanges - 1
        if is_new and not entry.extra:
            yield entry, run.history[-1]


def _candidate_row(entry: Entry) -> dict[str, Any]:
    run = entry.progress
    last = {} if run.failure else entry.figures
    return {
        "run": entry.number,
        "baseline": entry.extra,
        "group": entry.candidates[0],
        "candidates": len(entry.candidates),
        "status": _status(run, "given up" if run.given_up else "finished"),
        "round": last.get("round", np.nan),
        "validation_risk": last.get("validation_risk", np.nan),
    }


def _status(run: RunProgress, otherwise: str) -> str:
    return "diverged" if run.failure else otherwise


def keys_of_run(entry: Entry) -> dict[str, Any]:
    """Return what tells a run from the others: its swept keys, its trial and its number."""
    run = entry.plan.run
    repeat = {"repeat": run.repeat} if entry.config.repeats > 1 else {}
    return {**entry.setting.labels, "trial": run.trial, **repeat, "run": entry.number}


def _run_row(entry: Entry, observer: StackObserver) -> dict[str, Any]:
    plan, run = entry.plan, entry.progress
    row: dict[str, Any] = {"run": entry.number, **dict.fromkeys(RISKS, np.nan)}
    if run.history and not run.failure:
        sizes = run.by_client[ROWS]
        row |= {name: value for name, value in entry.figures.items() if name != "round"}
        row["train_rows"] = int(sizes[RowSet.TRAINED].sum())
        row["held_out_rows"] = int(sizes[RowSet.HELD_OUT][_population(entry) > 0].sum())
        row |= _fixed_rows(entry) | drift_risks.of_run(run.history)
        if (threshold := _threshold(entry)) is not None:
            row |= risks.at_threshold(entry.totals("auc"), threshold)
        if plan.run.checkpoint:
            row |= {"checkpoint_round": plan.run.checkpoint, "bytes_sent": run.bytes_sent}
        if not plan.run.is_masked:
            row = risks.with_gaps(row | _over_clients(entry) | among_sound_clients(entry))
        row |= observer.figures(plan.run, run.sums, plan.run.last_scored, last_only=True)
    return row | {
        "rounds": plan.run.rounds,
        "local_steps": run.local_steps,
        "status": _status(run, "incomplete" if run.lost else "finished"),
        "remark": run.failure or (f"went on without {', '.join(run.lost)}" if run.lost else ""),
        "lost_clients": len(run.lost),
    }


def _threshold(entry: Entry) -> float | None:
    totals = entry.totals("auc")
    return risks.threshold_for(totals, entry.progress.given, entry.config.target_sensitivity)


def _population(entry: Entry) -> Array:
    """Return each client's size in the population risk; 0 if it has no part in it."""
    plan, sizes = entry.plan, entry.progress.by_client[ROWS]
    planned = np.array(plan.rows + (0,) * len(plan.unseen))
    counted = planned if plan.run.counts_undrawn else sizes[RowSet.TRAINED]
    return np.where(sizes[RowSet.HELD_OUT], counted, 0)


def _over_clients(entry: Entry) -> Figures:
    """Return the figures that need each client's own risks."""
    plan, run, config = entry.plan, entry.progress, entry.config
    own_rows_differ = config.partition != "iid" and config.population != "test"
    has_spread = plan.unseen or config.has_named_clients
    if not (own_rows_differ or has_spread):
        return {}
    row: Figures = {}
    columns = client_columns(entry)
    sizes = run.by_client[ROWS] | {RowSet.HELD_OUT: _population(entry)}
    if has_spread:
        own = dict.fromkeys(sizes, columns["risk"]) | {RowSet.TRAINED: columns["empirical_risk"]}
        row |= risks.spread_over_clients({rows: (own[rows], sizes[rows]) for rows in sizes})
    counted = sizes["population"] > 0
    if own_rows_differ and plan.run.task.classes and len(plan.clients) >= 10 and counted.any():
        # Chance helps to put a client among the worst, by up to about two of its errors.
        units = float(1 / np.mean(1 / columns["held_out_rows"][counted])) / 2
        for name in (name for name in ("risk", "personal_risk") if name in columns):
            worst = np.sort(columns[name][counted])[-math.ceil(counted.sum() / 10) :].mean()
            row[f"worst_tenth_{name}"] = worst
            row[f"worst_tenth_{name}_se"] = error_of_a_share(worst, units)
    return row


def _fixed_rows(entry: Entry) -> dict[str, float]:
    """Where every trial scores the same rows, return how many they are worth."""
    config, totals = entry.config, entry.totals("risk")
    is_fixed = {
        "population": config.population == "test"
        or (config.time_column and config.dataset != SYNTHETIC),
        "unseen": config.unseen in (0, "each"),
    }
    return {f"{rows}_fixed_rows": totals[rows].units for rows in totals if is_fixed.get(rows)}


def _card(entry: Entry, setup: Setup) -> ModelCard:
    plan, setting, progress = entry.plan, entry.setting, entry.progress
    run, algorithm, layout = plan.run, setting.algorithm, setting.model.layout
    rows = TrainedRows(
        setup.fingerprints, setup.data.classes, run.deal, run.trial, plan.clients, plan.rows
    )
    return ModelCard(
        setup.data,
        setup.schema,
        run.task,
        replace(run.training, model=setting.model.factory or run.training.model),
        layout,
        (*setup.known, rows),
        threshold=_threshold(entry),
        pretrained=setting.history.pretrained,
        # One trial's validation rows are another's held-out rows, so tuning counts as picking.
        picked_from=setting.history.candidates * setting.candidates,
        title=setting.config.family.title,
        findings={
            name: np.ravel(progress.server_state[name]).tolist() for name in algorithm.stores
        },
        privacy=privacy_of(entry),
        lacks_own_layers=bool(algorithm.stays(layout).any()),
    )
