"""The key `metrics`. All of a study's settings share them."""

from collections.abc import Mapping, Sequence

from clients.protocol.data import Schema, split_names
from clients.protocol.errors import InputError
from clients.protocol.messages import ModelInfo
from clients.protocol.metric import Metric
from clients.protocol.plugins import build, own_fields
from clients.protocol.run import Plugin
from fedgen_flwr.config.catalogue import BUILT_IN
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.resolve import own_options, plugin

_FOR_TWO_CLASS_TABLES = (
    "auc", "sensitivity", "specificity", "brier", "calibration-slope", "observed-over-expected",
)  # fmt: skip
_MOST_CLASSES = 30


def named_metrics(configs: Sequence[Config], schema: Schema) -> dict[str, Plugin]:
    """Return the study's metrics by the names of their columns."""
    config, named = configs[0], dict[str, Plugin]()
    names = split_names(config.metrics)
    if config.metrics == "auto":
        names = _usual_metrics(schema) if config.family.makes_predictions else ()
    elif names and not config.family.makes_predictions:
        raise InputError(
            f"model={config.model} makes no predictions to measure. Leave metrics out."
        )
    if config.target_sensitivity and "auc" not in names:  # the threshold comes from its histograms
        names = ("auc", *names)
    for name in names:
        metric = plugin(config, "metrics", name)
        kind = type(build(metric, Metric))
        column = name.replace("-", "_") if name in BUILT_IN["metrics"] else kind.__name__.lower()
        if column in (*named, "risk", "loss"):
            raise InputError(f"metrics={name!r}: the name {column!r} is taken. Rename the class.")
        for key in own_fields(kind):
            if len({dict(own_options(c)).get(key) for c in configs}) > 1:
                raise InputError(f"{key} belongs to a metric, and cannot be swept. Give one value.")
        named[column] = metric
    return named


def _usual_metrics(schema: Schema) -> tuple[str, ...]:
    if not schema.columns or not 2 <= len(schema.classes) <= _MOST_CLASSES:
        return ()
    return _FOR_TWO_CLASS_TABLES if len(schema.classes) == 2 else ("auc", "balanced-error")


def require_probabilities(
    config: Config, metrics: Mapping[str, Metric], infos: Sequence[ModelInfo]
) -> None:
    """Refuse a metric that was asked for, and that none of the models can give."""
    needy = [name for name, metric in metrics.items() if metric.needs_probabilities]
    if needy and config.metrics != "auto" and not any(info.gives_log_odds for info in infos):
        raise InputError(
            f"The metric {needy[0].replace('_', '-')} needs probabilities, and this model gives "
            "none. Set model=logistic or a network, or leave the metric out."
        )
