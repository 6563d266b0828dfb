"""Which statistics a run measures, on which rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from clients.protocol.data import MADE_CLIENTS, SYNTHETIC
from clients.protocol.run import REPORTED, Measurement, RowSet
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.constant_guess import ConstantGuess
from fedgen_flwr.statistics.derivatives import FEWEST_SITES
from fedgen_flwr.statistics.detection_rates import DetectionRates
from fedgen_flwr.statistics.drift_risks import DriftRisks
from fedgen_flwr.statistics.errors_by_class import ErrorsByClass
from fedgen_flwr.statistics.excess_risk import ExcessRisk
from fedgen_flwr.statistics.further_losses import FurtherLosses
from fedgen_flwr.statistics.left_out import LeftOut
from fedgen_flwr.statistics.risk import Risk
from fedgen_flwr.statistics.validation_risk import ValidationRisk
from strategies.data_summary import DataSummary
from strategies.schedule import Plan

_HELD = (RowSet.HELD_OUT, RowSet.UNSEEN)


def leaving_out(plan: Plan, setting: Setting, data: DataSummary) -> tuple[Measurement, ...]:
    """Return the measurement by which each site leaves itself out of a run, if it can."""
    config = setting.config
    has_sites = config.has_named_clients and config.client_column != MADE_CLIENTS
    is_table = len(data.schema.shape) == 1
    is_one_fit = config.solver == "exact" and config.family.has_coefficients and is_table
    is_whole = not (config.has_fault or plan.sampled or plan.run.checkpoint or setting.left_out)
    may_send = config.secure_sums or not any(site.has_policy for site in data.descriptions)
    if has_sites and is_one_fit and is_whole and may_send and len(plan.clients) >= FEWEST_SITES:
        sets = (RowSet.DEALT,)
        return (measuring(LeftOut, *sets, by_client=sets, last_only=True, least=data.min_count),)
    return ()


def measurements_of(
    plan: Plan, setting: Setting, metrics: Iterable[Measurement], *, lists_clients: bool
) -> tuple[Measurement, ...]:
    """Return all that a run measures but what its certificates want. The risk comes first.

    If the study `lists_clients`, each named client gets its own figures for the metrics.
    """
    run, config = plan.run, setting.config
    if not config.family.makes_predictions:
        return ()
    sets, held = (REPORTED, _HELD) if plan.unseen else (REPORTED[:2], _HELD[:1])
    guessed = RowSet.TRAINED if run.deal.trains_on_slice else RowSet.HELD_OUT
    new_clients, is_named = held[1:], config.has_named_clients

    found = [measuring(Risk, *sets, by_client=sets, tolerance=config.error_tolerance)]
    found.append(measuring(FurtherLosses, *sets))
    if run.personaliser:
        found.append(measuring(Risk, *sets, by_client=held, model="personal", name="personal_risk"))
    if run.deal.population == "test" and run.task.classes:
        found.append(measuring(ErrorsByClass, *sets[:2]))
    found.append(measuring(ConstantGuess, guessed, *(new_clients if run.task.classes else ())))
    if run.deal.validation:
        model: Any = "personal" if run.personaliser else "global"
        found.append(measuring(ValidationRisk, RowSet.VALIDATION, model=model))
    if run.deal.in_time and setting.uses_shards_once:
        found.append(measuring(DriftRisks, RowSet.NEXT, RowSet.LATEST))
    if config.dataset == SYNTHETIC and not config.drift:
        found.append(measuring(ExcessRisk, guessed))
    if run.task.classes == 2:
        pooled, each = (() if run.is_masked else held[:1]), (held if is_named else ())
        found.append(measuring(DetectionRates, *pooled, by_client=each, last_only=True))

    validation = (RowSet.VALIDATION,) if run.deal.validation else ()
    by_client = sets if lists_clients and is_named else new_clients
    return (*found, *(_on(metric, sets + validation, by_client) for metric in metrics))


@cache  # a message carries a shared object only once
def _on(
    metric: Measurement, rows: tuple[RowSet, ...], by_client: tuple[RowSet, ...]
) -> Measurement:
    return replace(metric, rows=rows, by_client=by_client)
