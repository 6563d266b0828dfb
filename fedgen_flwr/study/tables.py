"""A finished stack as rows of the results tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.terms import Array, TrainedRows
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.folder import Part
from fedgen_flwr.study.certificates import certify
from fedgen_flwr.study.planner import CONTRACTION, Entry, Planner
from strategies import metrics
from strategies.census import Census
from strategies.stack import RunState, Stack

RISKS = ("empirical_risk", "population_risk", "generalization_error")


def to_part(entries: Sequence[Entry], stack: Stack, planner: Planner) -> Part:
    """Return the tables, models and model cards of a finished stack."""
    census = planner.census
    pairs = list(zip(entries, stack.state.runs, strict=True))
    main = [(entry, run) for entry, run in pairs if not entry.baseline]
    keys = pd.DataFrame([_keys(entry) for entry in entries])
    certificates, withheld = certify(entries, stack, planner)
    tables = {
        "runs": pd.DataFrame([_run_row(entry, run) for entry, run in main]),
        "rounds": pd.DataFrame(
            [{"run": e.number, **row} for e, run in main for row in run.history]
        ),
        "certificates": certificates,
        "clients": _client_rows(main, census),
        "baselines": _client_rows(
            [p for p in pairs if p[0].baseline not in ("", CONTRACTION)], census
        ),
        "contraction": pd.DataFrame(
            {
                "run": entry.number,
                "q_mean": np.mean(run.contractions),
                "q_max": max(run.contractions),
            }
            for entry, run in pairs
            if run.contractions
        ),
    }
    if len(baselines := tables["baselines"]):
        kinds = {entry.number: entry.baseline for entry in entries}
        baselines.insert(1, "baseline", baselines["run"].map(kinds))
    joined = {name: keys.merge(table, on="run") for name, table in tables.items() if len(table)}
    if len(withheld):
        joined["withheld"] = withheld
    kept = [at for at, (entry, run) in enumerate(pairs) if not (entry.baseline or run.failure)]
    return Part(
        runs=tuple(entry.number for entry in entries),
        tables=joined,
        modelled=tuple(entries[at].number for at in kept),
        models=stack.state.models[kept],
        cards=tuple(_card(entries[at], stack, planner) for at in kept),
    )


def _keys(entry: Entry) -> dict[str, Any]:
    run = entry.plan.run
    repeat = {"repeat": run.repeat} if entry.setting.config.repeats > 1 else {}
    return {**entry.setting.labels, "trial": run.trial, **repeat, "run": entry.number}


def _run_row(entry: Entry, run: RunState) -> dict[str, Any]:
    plan, config, sums = entry.plan, entry.setting.config, run.client_sums
    row: dict[str, Any] = {"run": entry.number, **dict.fromkeys(RISKS, np.nan)}
    if not run.failure:
        row |= {name: value for name, value in run.history[-1].items() if name != "round"}
        trained = sums["train/rows"] > 0
        row |= {
            "train_rows": int(sums["train/rows"].sum()),
            "held_out_rows": int(sums["held/rows"][trained].sum()),
        }
        row |= _fixed_rows(entry, sums["held/rows"])
        if plan.unseen or config.partition == "natural":
            row |= metrics.spread_over_clients(sums, np.arange(len(trained)) >= len(plan.clients))
        if "held/positives" in sums:
            totals = {name: values[trained].sum(keepdims=True) for name, values in sums.items()}
            row |= {name: float(value[0]) for name, value in _detection(totals).items()}
    return row | {
        "rounds": plan.rounds,
        "local_steps": _local_steps(entry),
        "status": "diverged" if run.failure else "incomplete" if run.lost else "finished",
        "remark": run.failure or (f"went on without {', '.join(run.lost)}" if run.lost else ""),
    }


def _fixed_rows(entry: Entry, held: Array) -> dict[str, float]:
    """Where every trial scores the same rows, return how many a mean over clients is worth."""
    plan, config, K = entry.plan, entry.setting.config, len(entry.plan.clients)
    if config.population == "test":
        return {"population_fixed_rows": float(held.sum())}
    if config.unseen not in (0, "each") or not len(rows := held[K:][held[K:] > 0]):
        return {}
    shares = rows / rows.sum() if plan.by_size else np.full(len(rows), 1 / len(rows))
    return {"unseen_fixed_rows": float(1 / (shares**2 / rows).sum())}


def _local_steps(entry: Entry) -> int:
    """Return the steps that the first client takes in all."""
    plan, training = entry.plan, entry.plan.run.training
    if training.steps or training.solver == "exact":
        return training.steps
    parts = int(np.ravel(plan.turn(1)[0])[0])
    size, larger = divmod(plan.rows[0], parts)
    batches = larger * -(-(size + 1) // training.batch_size) + (parts - larger) * -(
        -size // training.batch_size
    )
    return batches * training.epochs * plan.passes


def _detection(sums: dict[str, Array]) -> dict[str, Array]:
    """Return sensitivity and specificity on held-out rows. The second class is the positive."""
    positives, missed = sums["held/positives"], sums["held/missed_positives"]
    negatives, false_alarms = sums["held/rows"] - positives, sums["held/risk"] - missed
    return {
        "sensitivity": 1 - missed / np.where(positives > 0, positives, np.nan),
        "specificity": 1 - false_alarms / np.where(negatives > 0, negatives, np.nan),
    }


def _client_rows(pairs: Sequence[tuple[Entry, RunState]], census: Census) -> pd.DataFrame:
    pairs = [(entry, run) for entry, run in pairs if not run.failure]
    if not pairs:
        return pd.DataFrame()
    shared = set.intersection(*(set(run.client_sums) for _, run in pairs))
    sums = {name: np.concatenate([run.client_sums[name] for _, run in pairs]) for name in shared}
    plans = [entry.plan for entry, _ in pairs]
    sizes = np.array([(len(plan.clients), len(plan.unseen)) for plan in plans])
    table = pd.DataFrame(
        {
            "run": np.repeat([entry.number for entry, _ in pairs], sizes.sum(axis=1)),
            "client": [name for plan in plans for name in plan.clients + plan.unseen],
            "role": np.repeat(np.tile(["participant", "unseen"], len(plans)), sizes.ravel()),
            "train_rows": sums["train/rows"].astype(int),
            "held_out_rows": sums["held/rows"].astype(int),
            "empirical_risk": metrics.client_means(sums, "train", "risk"),
            "risk": metrics.client_means(sums, "held", "risk"),
        }
    )
    if any(plan.run.deal.partition == "natural" for plan in plans):
        guesses = {name: 1 - info.commonest_share for name, info in census.clients.items()}
        table["guess_risk"] = table["client"].map(guesses)
        table = table.assign(**_detection(sums) if "held/positives" in sums else {})
    return table


def _card(entry: Entry, stack: Stack, planner: Planner) -> ModelCard:
    plan, setup = entry.plan, stack.setup
    run = plan.run
    rows = TrainedRows(
        setup.fingerprints, setup.data.classes, run.deal, run.trial, plan.clients, plan.rows
    )
    return ModelCard(
        setup.data,
        setup.schema,
        run.task,
        run.training,
        stack.layout,
        (*setup.known, rows),
        pretrained=planner.is_pretrained(entry),
        picked_from=planner.first_card.picked_from if planner.first_card else 1,
    )
