"""How precisely a run's rows tell each of its figures. The intervals are made from these."""

from collections.abc import Mapping

from clients.protocol.arrays import Array
from clients.protocol.model import Task
from clients.protocol.run import RowSet
from clients.protocol.scores import TotalsBySet
from clients.protocol.standard_errors import LARGE_ERROR, Values, error_of_a_mean, error_of_a_share


def effective_units(units: Array, weights: Array) -> float:
    """Return how many rows or groups a weighted mean over clients is worth, after Kish."""
    counted = (units > 0) & (weights > 0)
    shares = weights[counted] / weights[counted].sum()
    return float(1 / (shares**2 / units[counted]).sum())


def error_of_a_risk(risk: Values, units: Values, task: Task, totals: TotalsBySet) -> Values:
    """Return the standard error of a risk on so many units, which vary as the held-out ones do."""
    if RowSet.HELD_OUT not in totals or not (moments := totals[RowSet.HELD_OUT].moments).any():
        return error_of_a_share(risk, units)
    mean = float(moments[0, 1] / moments[0, 0])
    variance = float(moments[1] @ [mean**2, -2 * mean, 1] / moments[1, 0])
    if not task.classes:
        return error_of_a_mean(risk**2 * variance / (mean**2 or 1), units, LARGE_ERROR * risk)
    # A group's share of errors varies less than one row's 0 or 1. Few groups may hide how much.
    doubt = float(moments[1, 0] / moments[0, 0] ** 2)
    narrowing = min((variance + doubt) / (mean * (1 - mean) + doubt), 1)
    return error_of_a_share(risk, units / narrowing)


def errors_of_losses(
    figures: Mapping[str, float], units: Mapping[str, float], task: Task, totals: TotalsBySet
) -> dict[str, float]:
    """Return `_se` for each risk among the figures. `units` has those of each group of rows."""
    errors = {}
    for group, count in units.items():
        for name in (f"{group}_risk", f"{group}_personal_risk"):
            if name in figures:
                errors[f"{name}_se"] = error_of_a_risk(figures[name], count, task, totals)
        if (name := f"{group}_beyond_tolerance") in figures:
            errors[f"{name}_se"] = error_of_a_share(figures[name], count)
    return errors
