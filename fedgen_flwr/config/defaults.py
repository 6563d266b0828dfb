"""What `auto` becomes for a model and its data.

Stored configurations can hold `auto`, so a value here never changes. A better default goes into a
new edition of the key `rules`.
"""

import math
from typing import Any

from clients.learners.registry import RESNETS
from clients.protocol.specs import NAMED_DATASETS, Schema, is_split
from fedgen_flwr.config.keys import Config
from strategies.data_summary import DataSummary

_MOST_BASELINE_CLIENTS = 20
_MANY_INPUTS = 1000
_NEWTON_BY_DEFAULT = 500
_LOCAL_TRAINING: dict[str, dict[str, Any]] = {
    "svm": {"epochs": 40, "batch-size": 1, "lr": 0.01, "weight-decay": 1e-4, "init": "zeros"},
    "logistic": {"epochs": 20, "batch-size": 10, "lr": 0.1, "weight-decay": 1e-4, "init": "zeros"},
    "linear": {"epochs": 10, "batch-size": 10, "lr": 0.01, "weight-decay": 0.0, "init": "zeros"},
    "mlp": {"epochs": 20, "batch-size": 10, "lr": 0.1, "weight-decay": 0.0},
    "resnet": {"epochs": 1, "batch-size": 128, "lr": 0.1, "weight-decay": 5e-4},
    "other": {"epochs": 1, "batch-size": 20, "lr": 0.03, "weight-decay": 0.0},
}


def auto_values(config: Config, data_summary: DataSummary, *, sgd: bool) -> dict[str, Any]:
    """Return what each key would become in this setting, were it `auto`."""
    own_data = config.dataset not in NAMED_DATASETS or not data_summary.simulated
    family = "resnet" if config.model in RESNETS else config.model
    few_clients = config.partition == "natural" and 1 < int(config.K) <= _MOST_BASELINE_CLIENTS
    is_quick = config.is_linear or config.model == "mlp"
    sizes_differ = is_split(config.partition) and config.partition != "classes" and not config.n
    if config.partition == "natural" and own_data and config.edition.rows_count_the_same:
        sizes_differ = not config.n
    values = {
        **_LOCAL_TRAINING.get(family, _LOCAL_TRAINING["other"]),
        "anneal": 1.0,
        "weights": "size" if sizes_differ else "uniform",
        "kernel": "rbf",
        "trainer": "auto" if config.edition.fast_trainers or config.is_linear else "plain",
        "gamma": 1 / math.prod(data_summary.schema.shape or (config.dimension,)),
        "solver": "exact" if not sgd and _has_exact_solver(config, data_summary.schema) else "sgd",
        "intercept": config.model == "logistic" or (own_data and config.model == "linear"),
        "augment": config.dataset == "cifar10" and not config.is_linear,
        "baselines": own_data and few_clients and is_quick and config.unseen != "each",
        "intervals": "corrected" if own_data else "pool",
    }
    if config.model == "mlp" and math.prod(data_summary.schema.shape) > _MANY_INPUTS:
        values["lr"] = 0.01
    if config.edition.table_defaults and own_data and config.is_linear:
        values["intercept"] = True
        if data_summary.schema.columns:
            values |= _for_a_table(config, data_summary.schema)
    if config.schedule == "epochs":  # each row comes back in every round
        values["epochs"] = 1
    return values


def _has_exact_solver(config: Config, schema: Schema) -> bool:
    if config.model == "logistic":
        needs_shards = config.time_column or config.held_out == "checkpoint"
        return (
            bool(schema.columns) and not needs_shards and coefficients(schema) <= _NEWTON_BY_DEFAULT
        )
    return config.model == "linear"


def coefficients(schema: Schema) -> int:
    """Return the size of a logistic regression with intercepts."""
    return (math.prod(schema.shape) + 1) * (1 if len(schema.classes) == 2 else len(schema.classes))


def _for_a_table(config: Config, schema: Schema) -> dict[str, Any]:
    """Scale the kernel and the steps to a row's squared length. docs/data.md has the reasons.

    They follow from the table's form alone, so nothing is fitted on any row, and they are the
    same for every K, n and R, so that a sweep of those compares like with like.
    """
    variances = (
        1 - 1 / c.value_width if c.kind == "category" else c.kind == "number"
        for c in schema.columns
    )
    squared_length = max(sum(variances), 1)
    if config.model == "linear":
        return {"epochs": 50, "lr": _rounded(0.5 / (squared_length + 1)), "anneal": 0.1}
    if config.model == "logistic":
        return {"lr": _rounded(8 / (squared_length + 1)), "anneal": 0.1}
    values = {"epochs": 10, "anneal": 0.1, "gamma": _rounded(1.5 / squared_length)}
    if not config.features:
        return values | {"lr": _rounded(2 / squared_length)}
    if config.kernel == "rbf":
        return values | {"lr": 1.0}
    return values | {"kernel": "mixed", "lr": 0.3}


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
