"""The figures of one of a run's rounds, and which clients each is about."""

from collections.abc import Mapping

import numpy as np

from clients.protocol.metric import Metric
from clients.protocol.run import BY_CLIENT, RowSet
from fedgen_flwr.analysis import drift, risks
from fedgen_flwr.analysis.risks import Weights
from fedgen_flwr.analysis.statistics import GROUPS
from fedgen_flwr.study.standard_errors import effective_units, errors_of_losses
from strategies.schedule import Plan
from strategies.stack import DivergedError, RunProgress

_EXPLODED = 1000
"""A regression has diverged if it ends this many times worse than always predicting zero."""


def client_sizes(plan: Plan, run: RunProgress) -> Weights:
    """Return each client's rows for each risk. One that has not trained yet has no empirical."""
    trained, held = (run.scores[rows].rows for rows in BY_CLIENT)
    planned = np.array(plan.rows + (0,) * len(plan.unseen))
    population = planned * (held > 0) if plan.run.counts_undrawn else trained * (held > 0)
    return Weights(trained, population, held * (planned == 0))


def _weights(plan: Plan, run: RunProgress) -> Weights:
    sizes = client_sizes(plan, run)
    equal, n = sizes.equal(), np.array(plan.rows + (0,) * len(plan.unseen))
    if plan.run.pools_rows:
        held = run.scores[RowSet.HELD_OUT].rows * equal.population
        return Weights(sizes.empirical, held, sizes.unseen if plan.run.by_size else equal.unseen)
    if not plan.run.by_size:
        return equal
    return Weights(n * equal.empirical, n * equal.population, sizes.unseen)


def units_scored(plan: Plan, run: RunProgress) -> dict[str, float]:
    """Return how many rows or groups each of a run's three risks is worth, if it has any."""
    trained, held = (run.scores[rows].rows for rows in BY_CLIENT)
    return {
        group: effective_units(units, weights)
        for group, units, weights in zip(
            GROUPS, (trained, held, held), _weights(plan, run), strict=True
        )
        if weights.any()
    }


def measure(
    plan: Plan, run: RunProgress, round_: int, metrics: Mapping[str, Metric]
) -> dict[str, float]:
    """Return the figures of a run's latest evaluation, or raise `DivergedError`."""
    task, labels = plan.run.task, run.evidence["labels"]
    figures = risks.mean_losses(run.scores, _weights(plan, run))
    # Whether a private run ends must not depend on its training rows.
    judged = [
        group for group in risks.SET_OF_GROUP if not (plan.run.noise and group == "empirical")
    ]
    if not all(np.isfinite(figures.get(f"{group}_risk", 0)) for group in judged):
        raise DivergedError(f"its risk after round {round_} is not finite")
    if "errors by class" in run.evidence:
        figures |= risks.at_the_training_mix(figures, run.evidence["errors by class"])
    figures["guess_risk"] = task.target.risk_of_guessing(labels)
    if not (task.classes or plan.run.noise) and round_ == plan.run.last_scored:
        of_zero = figures["guess_risk"] + (labels[1] / labels[0] + task.label_scaling.mean[0]) ** 2
        if figures["empirical_risk"] > _EXPLODED * of_zero > 0:
            raise DivergedError(f"its training risk grew to {figures['empirical_risk']:.2g}")
    if validation := run.totals.get(RowSet.VALIDATION):
        weight, total, _ = validation.moments[0]
        figures["validation_risk"] = float(total / weight)
        if not np.isfinite(total):
            raise DivergedError(f"its validation risk after round {round_} is not finite")
    if RowSet.NEXT in run.totals and round_ < plan.run.rounds:
        figures |= drift.of_round(
            run.totals[RowSet.NEXT].moments, run.totals[RowSet.LATEST].moments
        )
    if "optima" in run.evidence:  # for inputs N(0, I), an excess risk is a squared distance
        own, common, model = run.evidence["optima"] / labels[0]
        figures["excess_risk"] = float((model - common) @ (model - common))
        figures["semi_excess_risk"] = float((model - own) @ (model - own))
    if "unseen labels" in run.evidence:
        figures["new_client_guess_risk"] = task.target.risk_of_guessing(
            run.evidence["unseen labels"]
        )
    units = units_scored(plan, run)
    figures |= errors_of_losses(figures, units, task, run.totals) | _metrics(run, metrics, units)
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def _metrics(
    run: RunProgress, metrics: Mapping[str, Metric], units: Mapping[str, float]
) -> dict[str, float]:
    figures = {}
    for name, metric in metrics.items():
        for group, rows in risks.SET_OF_GROUP.items():
            if sums := risks.metric_sums(run.totals, rows, name):
                figures[f"{group}_{name}"] = float(metric.unbiased(sums, units[group]))
                figures[f"{group}_{name}_se"] = float(metric.standard_error(sums, units[group]))
        if all(both := [risks.metric_sums(run.totals, rows, name) for rows in BY_CLIENT]):
            figures[name] = metric.contrast(*both)
    return figures
