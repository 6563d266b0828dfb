"""What is kept of a run's scores once its figures are known. All of that can reach a file."""

from collections.abc import Mapping

import numpy as np

from clients.protocol import histograms
from clients.protocol.cells import FEWEST_PEOPLE, is_small
from clients.protocol.metric import Metric
from clients.protocol.run import RowSet
from clients.protocol.scores import ClientScores, bin_targets
from fedgen_flwr.analysis import risks
from fedgen_flwr.study.figures import client_sizes
from strategies.schedule import Plan
from strategies.stack import RunProgress


def forget_individuals(plan: Plan, run: RunProgress, metrics: Mapping[str, Metric]) -> None:
    """Merge the histograms' bins, and blank what a named client's few events would show."""
    if metrics:
        _merge_histograms(run, metrics)
    if plan.run.deal.partition == "natural" and run.scores[RowSet.HELD_OUT].counts:
        counted = client_sizes(plan, run).population > 0
        run.evidence |= risks.detection(run.scores[RowSet.HELD_OUT], counted)
        for scores in run.scores.values():
            _blank_small_classes(scores)


def _merge_histograms(run: RunProgress, metrics: Mapping[str, Metric]) -> None:
    """Only the last evaluation has counted its people, so an earlier one keeps no histogram."""
    run.bin_targets = run.bin_targets or bin_targets(run.totals, FEWEST_PEOPLE)
    for totals in run.totals.values():
        for name, sums in list(totals.metrics.items()):
            if metrics[name].rows_in_bins(sums) is None:
                continue
            if name in run.bin_targets:
                totals.metrics[name] = histograms.moved(sums, run.bin_targets[name])
            else:
                del totals.metrics[name]
        totals.people = {}


def _blank_small_classes(scores: ClientScores) -> None:
    if scores.counts:
        by_class = np.array([scores.counts["positives"], scores.rows - scores.counts["positives"]])
        has_few = is_small(by_class.round(6), FEWEST_PEOPLE).any(axis=0)
        for table in (scores.counts, scores.figures, scores.errors, scores.curves):
            for values in table.values():
                values[has_few] = np.nan
