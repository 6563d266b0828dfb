"""The key `metrics`. All of a study's settings share them."""

from collections.abc import Iterable, Sequence

import numpy as np

from clients.protection.traits import READ_INPUTS
from clients.protocol.data import Schema, split_names
from clients.protocol.errors import InputError
from clients.protocol.messages import ModelInfo
from clients.protocol.metric import Metric, OfMetric, statistic_of
from clients.protocol.model import Task
from clients.protocol.plugins import build, overrides, own_fields
from clients.protocol.run import REPORTED, Measurement
from clients.protocol.statistic import Limits, Sample, Statistic
from fedgen_flwr.config.catalogue import BUILT_IN, own_options, plugin
from fedgen_flwr.config.keys import Config

_FOR_TWO_CLASS_TABLES = (
    "auc", "sensitivity", "specificity", "brier", "calibration-slope", "observed-over-expected",
)  # fmt: skip
_MOST_CLASSES = 30
NAME_IS_TAKEN = "metrics={!r}: the name {!r} is taken. Rename the class or its figure."


def named_metrics(configs: Sequence[Config], schema: Schema) -> tuple[Measurement, ...]:
    """Return the study's metrics and statistics. Each run chooses the rows for them."""
    config, named = configs[0], dict[str, Measurement]()
    names = split_names(config.metrics)
    if config.metrics == "auto":
        names = usual_metrics(schema) if config.family.makes_predictions else ()
    elif names and not config.family.makes_predictions:
        raise InputError(
            f"model={config.model} makes no predictions to measure. Leave metrics out."
        )
    if config.target_sensitivity and "auc" not in names:  # the threshold comes from its histograms
        names = ("auc", *names)
    for name in names:
        metric = plugin(config, "metrics", name)
        kind = type(build(metric, Metric, Statistic))
        column = name.replace("-", "_") if name in BUILT_IN["metrics"] else kind.__name__.lower()
        if column in (*named, "risk"):
            raise InputError(NAME_IS_TAKEN.format(name, column))
        for key in own_fields(kind):
            if len({dict(own_options(c)).get(key) for c in configs}) > 1:
                raise InputError(f"{key} belongs to a metric, and cannot be swept. Give one value.")
        named[column] = Measurement(column, metric, REPORTED)
        statistic_of(named[column])  # which refuses one without a trait
    return tuple(named.values())


def try_out(metrics: Iterable[Measurement], schema: Schema, task: Task) -> dict[str, Limits]:
    """Let each refuse made-up rows before anything trains. Return their measures, with limits."""
    measures: dict[str, Limits] = {}
    for one in metrics:
        statistic, rows = statistic_of(one), Sample.made_up(schema, task)
        if statistic.reveals not in READ_INPUTS:
            del rows.values["inputs"]
        _require_sums_that_add_up(statistic, rows, f"metrics={one.statistic.reference!r}")
        names = [one.name] if isinstance(statistic, OfMetric) else _figure_names(statistic, rows)
        if taken := [name for name in names if name in (*measures, "risk", "loss")]:
            raise InputError(NAME_IS_TAKEN.format(one.statistic.reference, taken[0]))
        measures |= dict.fromkeys(names, statistic.limits)
    return measures


def _require_sums_that_add_up(statistic: Statistic, rows: Sample, named: str) -> None:
    half = len(rows.labels) // 2
    whole, first, second = (statistic.sums(rows.take(part)) for part in np.s_[:, :half, half:])
    if not isinstance(whole, dict):
        raise InputError(f"{named}: `sums` must return a dict of arrays.")
    for name in whole | first | second:
        total, *parts = (np.asarray(own.get(name, np.inf), float) for own in (whole, first, second))
        have_one_shape = {part.shape for part in parts} == {total.shape}
        if not (have_one_shape and np.allclose(sum(parts), total, rtol=1e-4, equal_nan=True)):
            raise InputError(
                f"{named}: {name!r} of two parts of the rows does not add up to that of both. Let "
                "`sums` return sums of one shape, and take means or ratios in the server's method."
            )


def _figure_names(statistic: Statistic, rows: Sample) -> list[str]:
    named = f"The statistic {type(statistic).__name__}"
    if not overrides(statistic, Statistic, "result"):
        raise InputError(f"{named} has no method `result`. Write one.")
    with np.errstate(all="ignore"):
        figures = statistic.result(statistic.add_up(rows), len(rows.labels))
    if not isinstance(figures, dict) or any(map(np.ndim, figures.values())):
        raise InputError(f"{named}: `result` must return a dict of single numbers.")
    return [name for name in figures if not name.endswith("_se")]


def usual_metrics(schema: Schema) -> tuple[str, ...]:
    """Return what `metrics=auto` means, for a model that gives probabilities."""
    if not schema.columns or not 2 <= len(schema.classes) <= _MOST_CLASSES:
        return ()
    return _FOR_TWO_CLASS_TABLES if len(schema.classes) == 2 else ("auc", "balanced-error")


def require_probabilities(
    config: Config, metrics: Iterable[Measurement], infos: Sequence[ModelInfo]
) -> None:
    """Refuse a metric that was asked for, and that none of the models can give."""
    needy = [one.name for one in metrics if statistic_of(one).needs_probabilities]
    if needy and config.metrics != "auto" and not any(info.gives_log_odds for info in infos):
        raise InputError(
            f"The metric {needy[0].replace('_', '-')} needs probabilities, and this model gives "
            "none. Set model=logistic or a network, or leave the metric out."
        )
