"""The key `tune`: which runs are candidates for one place, and which of them are given up early.

That is successive halving (Jamieson and Talwalkar, AISTATS 2016). The pick itself is made when the
results are read, in `results/folder.py`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from clients.protocol.data import split_names
from clients.protocol.errors import InputError, listing
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.entry import Entry, grouped
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.config.catalogue import KEYS
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.sweeps import Keys, canonical
from fedgen_flwr.results.folder import Folder
from strategies.stack import Stack

_FROM_OTHER_ROWS = ("holdout", "new-client-mean", "new-client-quantile")
"""The bounds whose rows play no part in the pick."""
_FINALISTS = 2
_EARLIEST_ROUND = 3
_LARGEST_GROUP = 16
"""Fixed, and not from the key `memory`, which must not change a result."""


def tuned_keys(keys: Keys) -> tuple[str, ...]:
    """Return the keys that `tune` names, spelt as columns, or refuse them."""
    config = keys.first
    tuned = tuple(dict.fromkeys(map(canonical, split_names(config.tune))))
    for key in tuned:
        if key not in keys.swept:
            raise InputError(
                f"tune={config.tune!r} needs several values of {key} to pick from, as in "
                f"{key}=a,b,c. This study sweeps {listing(keys.swept) or 'nothing'}."
            )
        if key == "epsilon":
            raise InputError("tune would always pick the largest epsilon. Sweep it without tuning.")
        if key in keys.of_faults:
            raise InputError(f"tune would pick the mildest {key}. Sweep it without tuning.")
        about_rows = key in KEYS and KEYS[key].group in ("Study", "Data", "Clients")
        if about_rows and (key != "R" or config.shard_size):
            raise InputError(
                f"tune={config.tune!r}: {key} changes the rows or their weights, so its values "
                f"would be judged by different measures. Sweep {key} without tuning it."
            )
    if tuned and (config.repeats > 1 or config.contraction):
        raise InputError(
            "tune goes with neither repeats nor contraction. Tune first, and then run the picked "
            "values with those."
        )
    return tuple(key.replace("-", "_") for key in tuned)


def untuned(setting: Setting, tuned: Sequence[str]) -> tuple[object, ...]:
    """Return what the candidates for one place have in common."""
    return tuple(value for key, value in setting.labels.items() if key not in tuned)


def as_candidates(entries: Sequence[Entry], tuned: Sequence[str]) -> Iterator[Entry]:
    """Tell each run its rivals. A baseline is tuned like any other run, among its own kind."""

    def place(entry: Entry) -> object:
        return untuned(entry.setting, tuned), entry.plan.run.trial, entry.extra, entry.plan.clients

    for rivals in grouped(entries, place):
        numbers = tuple(entry.number for entry in rivals)
        for group in _comparable(rivals):
            own = tuple(entry.number for entry in group)
            for entry in group:
                scored = entry.plan.evaluate_at | _cuts(entry.plan.run.rounds, len(group)).keys()
                plan = replace(entry.plan, evaluate_at=frozenset(scored))
                yield replace(entry, plan=plan, candidates=numbers, compared_with=own)


def _comparable(rivals: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Group the rivals that are equally far after a round, and fit in one stack.

    Those that widen a grid come after the others have ended, so they race among themselves.
    """

    def pace(entry: Entry) -> object:
        plan = entry.plan
        return entry.kind(by_features=True), plan.R, plan.run.rounds, entry.setting.stage

    for entries in grouped(rivals, pace):
        count = math.ceil(len(entries) / _LARGEST_GROUP)
        yield from (entries[first::count] for first in range(count))


def _cuts(rounds: int, candidates: int) -> dict[int, int]:
    """Return how many candidates go on after an eighth, a quarter and half of the rounds."""
    going_on = {}
    for round_ in (rounds // 8, rounds // 4, rounds // 2):
        if round_ >= _EARLIEST_ROUND and candidates > _FINALISTS:
            candidates = going_on[round_] = math.ceil(candidates / 2)
    return going_on


def give_up_poor_candidates(entries: Sequence[Entry], stack: Stack) -> None:
    """Stop the worse half of each group whose latest scores are due for a cut."""
    runs = dict(zip((entry.number for entry in entries), stack.progress.runs, strict=True))
    scored = stack.progress.exchanges - 1
    for group, rounds in {entry.compared_with: entry.plan.run.rounds for entry in entries}.items():
        if going_on := _cuts(rounds, len(group)).get(scored):
            running = [runs[number] for number in group if not runs[number].is_stopped]
            running = [run for run in running if run.history]  # or else no client has trained yet
            running.sort(key=lambda run: run.history[-1]["validation_risk"])
            for run in running[going_on:]:
                run.given_up = True


def allow_for_new_rivals(folder: Folder, entries: Sequence[Entry]) -> None:
    """Amend each stored part whose candidates have more rivals in a widened grid.

    Their figures stay. No place then has a pick until all its candidates have ended.
    """
    by_number = {entry.number: entry for entry in entries}
    for path, part in folder.stored_parts():
        stored = part.tables["candidates"]
        counts = stored["run"].map(lambda number: len(by_number[number].candidates))
        growth = (counts / stored["candidates"]).set_axis(stored["run"])
        if (growth == 1).all():
            continue
        tables = part.tables | {"candidates": stored.assign(candidates=counts)}
        if "certificates" in tables:
            delta = entries[0].config.delta
            tables["certificates"] = _widened(tables["certificates"], growth, tables["runs"], delta)
        cards = (
            replace(card, picked_from=round(card.picked_from * growth[number]))
            for number, card in zip(part.modelled, part.cards, strict=True)
        )
        folder.write_part(path, replace(part, tables=tables, cards=tuple(cards)))


def _widened(
    bounds: pd.DataFrame, growth: "pd.Series[float]", runs: pd.DataFrame, delta: float
) -> pd.DataFrame:
    """Give each bound from the training rows the smaller share of delta that it now has."""
    cost = np.log(bounds["run"].map(growth)).mask(bounds["name"].isin(_FROM_OTHER_ROWS), 0)
    bounds = bounds.assign(complexity=bounds["complexity"] + cost)
    bounds["value"], figures = values(bounds, delta), runs.set_index("run")
    guesses = [
        figures.loc[row["run"]].get(About.in_row(row).guess_column, 1)
        for row in bounds.to_dict("records")
    ]
    return bounds.assign(vacuous=bounds["value"] >= guesses)
