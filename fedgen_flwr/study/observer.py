"""The server's side of measuring: what must be known before an evaluation, and its figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from clients.protection.traits import sums_scores
from clients.protocol.algorithm import Round
from clients.protocol.arrays import Array, add_to
from clients.protocol.cells import FEWEST_PEOPLE, is_small
from clients.protocol.errors import InputError
from clients.protocol.histograms import moved, targets_for
from clients.protocol.messages import Sums
from clients.protocol.metric import PEOPLE, TARGETS, statistic_of
from clients.protocol.run import REPORTED, Measurement, RowSet, Run
from clients.protocol.statistic import (
    LARGE_CLASSES,
    SQUARED_WEIGHTS,
    WEIGHT,
    Figures,
    Limits,
    Reveals,
    totals_named,
    totals_of,
)
from fedgen_flwr.analysis.risks import with_gaps
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.judging import CERTIFICATES
from fedgen_flwr.config.named_metrics import NAME_IS_TAKEN
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.buffers import Buffers
from fedgen_flwr.statistics.class_sizes import ClassSizes
from fedgen_flwr.statistics.risk import standard_errors
from strategies.progress import RunProgress
from strategies.round import Ask
from strategies.schedule import Plan
from strategies.stack import DivergedError, Stack

_EXPLODED = 1000
"""A regression has diverged if it ends this many times worse than always predicting zero."""


class StackObserver:
    """Implements `strategies.round.Observer` for the stack of these entries.

    Args:
        least: The fewest people that a bin or a class may have under masks.
        declare: Is told of each measure, with its limits.
    """

    def __init__(
        self, entries: Sequence[Entry], least: int, declare: Callable[[str, Limits], None]
    ) -> None:
        self._entries, self._least, self._declare = entries, least, declare
        self._statistic = cache(statistic_of)

    def before_round(self, stack: Stack, ask: Ask) -> None:
        round_ = stack.progress.exchanges
        due = np.flatnonzero(stack.scored(round_)).tolist()
        last = [at for at in due if stack.plans[at].run.last_scored == round_]
        self._estimate_buffers(stack, due, ask)
        if stack.setup.mask_keys:
            self._count_people(stack, last, ask)
        self._meet_needs(stack, last, ask)

    def _meet_needs(self, stack: Stack, due: list[int], ask: Ask) -> None:
        """Before a run's last model is scored, measure what its statistics need first."""
        needs: dict[int, dict[Measurement, Measurement]] = {}
        for at in due:
            given = stack.progress.runs[at].given
            for one in stack.plans[at].run.measurements:
                if one.name not in given and (needed := self._statistic(one).needs()):
                    needs.setdefault(at, {})[one] = needed
        for at, sums in ask({at: tuple(own.values()) for at, own in needs.items()}).items():
            for one, needed in needs[at].items():
                (total,) = totals_of(needed, sums).values()
                found = self._statistic(needed).given(total.sums, stack.setup.schema)
                stack.progress.runs[at].given[one.name] = found

    def _estimate_buffers(self, stack: Stack, due: list[int], ask: Ask) -> None:
        buffers = measuring(Buffers, RowSet.TRAINED, model="none")
        configs = {at: self._entries[at].config for at in due}
        wanted = {
            at: (buffers,)
            for at, config in configs.items()
            if config.normalisation == "estimate" and not config.family.is_light
        }
        for at, sums in ask(wanted).items():
            own = sums[buffers.key(RowSet.TRAINED)]
            model = stack.progress.models[at]
            model[stack.layout.part("buffers")] = own["buffers"] / own["clients"]
            stack.keep_model(at, stack.progress.exchanges)

    def _count_people(self, stack: Stack, due: list[int], ask: Ask) -> None:
        """Before a masked run's last scores are summed: count its classes and its bins, apart."""
        classes, wanted = measuring(ClassSizes, RowSet.TRAINED, RowSet.HELD_OUT), {}
        for at in due:
            run, is_counted = stack.plans[at].run, LARGE_CLASSES in stack.progress.runs[at].given
            if sums_scores(run) and not is_counted:
                histograms = (replace(one, by_client=()) for one in self._histograms(run))
                wanted[at] = (classes, *histograms)
        for at, sums in ask(wanted).items():
            given = stack.progress.runs[at].given
            for one in wanted[at][1:]:
                given[one.name] = {TARGETS: _bin_targets(one, sums, self._least)}
            sizes = [total.sums["people"] for total in totals_of(classes, sums).values()]
            are_large = not is_small(np.array(sizes), self._least).any()
            given[LARGE_CLASSES] = {str(rows): np.array(1) for rows in classes.rows if are_large}

    def _histograms(self, run: Run) -> list[Measurement]:
        return [
            one for one in run.measurements if self._statistic(one).reveals == Reveals.HISTOGRAM
        ]

    def on_update(self, plan: Plan, run: RunProgress, round_: Round, sums: Sums) -> None:
        for certificate in CERTIFICATES:
            add_to(run.tallies, certificate.observe(plan, round_, sums))

    def on_scores(self, plan: Plan, run: RunProgress, round_: int) -> Figures:
        sums, run.sums = run.sums, {}  # only the last model's are kept, and they can reach a file
        figures = self.figures(plan.run, sums, round_, last_only=False)
        figures |= standard_errors(plan.run, sums, figures)
        if round_ == plan.run.last_scored:
            _require_no_explosion(plan.run, sums, figures)
            for one in self._histograms(plan.run):
                _merge_bins(one, sums, run.given)
            run.sums = sums
        return {name: value for name, value in figures.items() if not math.isnan(value)}

    def figures(self, run: Run, sums: Sums, round_: int, *, last_only: bool) -> Figures:
        """Return the figures of the measurements that are, or are not, for the last model only."""
        figures: Figures = {}
        for one in (one for one in run.measurements if one.last_only == last_only):
            statistic, totals = self._statistic(one), totals_of(one, sums)
            for rows in (rows for rows in REPORTED if rows in totals):
                for name, value in statistic.result(totals[rows].means, totals[rows].units).items():
                    if f"{rows}_{name}" in figures:
                        raise InputError(NAME_IS_TAKEN.format(one.statistic.reference, name))
                    figures[f"{rows}_{name}"] = float(value)
                    if not name.endswith("_se"):
                        self._declare(name, statistic.limits)
            figures |= statistic.compare(totals, run, figures)
            _require_finite_risks(run, figures, round_)
        return with_gaps(figures)


def _require_finite_risks(run: Run, figures: Figures, round_: int) -> None:
    for rows in (*REPORTED, RowSet.VALIDATION):
        # Whether a private run ends must not depend on its training rows.
        is_judged = not (run.noise and rows == RowSet.TRAINED)
        if is_judged and not math.isfinite(figures.get(f"{rows}_risk", 0)):
            kind = "validation risk" if rows == RowSet.VALIDATION else "risk"
            raise DivergedError(f"its {kind} after round {round_} is not finite")


def _require_no_explosion(run: Run, sums: Sums, figures: Figures) -> None:
    if run.task.classes or run.noise:
        return
    for total in totals_named("constant guess", run, sums).values():
        mean = total.means["powers"][1] + run.task.label_scaling.mean[0]
        if figures["empirical_risk"] > _EXPLODED * (figures["guess_risk"] + mean**2) > 0:
            raise DivergedError(f"its training risk grew to {figures['empirical_risk']:.2g}")


def _bin_targets(measurement: Measurement, sums: Sums, least: int) -> Array:
    """Return how to merge bins so that each has `least` of every set's people.

    Unseen clients are left out, since they may be far fewer.
    """
    totals = totals_of(measurement, sums)
    people = [total.sums[PEOPLE] for rows, total in totals.items() if rows != RowSet.UNSEEN]
    return targets_for(people, least) if people else np.zeros(0, int)


def _merge_bins(measurement: Measurement, sums: Sums, given: Sums) -> None:
    """Merge a histogram's bins before it is stored, so that it shows no single score."""
    if measurement.name not in given:
        given[measurement.name] = {TARGETS: _bin_targets(measurement, sums, FEWEST_PEOPLE)}
    targets = given[measurement.name][TARGETS]
    for rows, total in totals_of(measurement, sums).items():
        own = sums.pop(measurement.key(rows))
        total.sums.pop(PEOPLE, None)
        if len(targets):
            weights = {name: own[name] for name in (WEIGHT, SQUARED_WEIGHTS)}
            sums[measurement.key(rows)] = moved(total.sums, targets) | weights
