"""What `auto` becomes: one table, from which the reference page takes its words too."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clients.learners.family import DataFacts
from clients.learners.registry import FAMILIES
from clients.protocol.arrays import Array
from clients.protocol.data import NAMED_DATASETS, DataSpec
from clients.protocol.model import Training
from clients.protocol.run import Partition, is_split
from fedgen_flwr.config.catalogue import Value
from fedgen_flwr.config.keys import USUAL_ROUNDS, Config
from fedgen_flwr.config.membership import Membership
from fedgen_flwr.config.private_defaults import private_default
from fedgen_flwr.config.sweeps import spell
from strategies.data_summary import DataSummary

_MOST_BASELINE_CLIENTS = 20


@dataclass(frozen=True)
class Facts:
    """All that a setting depends on beside its own keys.

    Attributes:
        clients: Who can take part, which follows from the study's largest n.
        asks_for_sgd: Whether some setting has a key that only SGD acts on.
        needs_secure_sums: Whether some setting's model does, under a policy.
        count_rows: Returns [trials, clients, classes] for a split.
    """

    spec: DataSpec
    data: DataSummary
    clients: Membership
    asks_for_sgd: bool
    needs_secure_sums: bool
    count_rows: Callable[[Partition, int], Array]

    @property
    def is_own(self) -> bool:
        """Whether the data are the user's, and none of the named data sets."""
        return self.spec.dataset not in NAMED_DATASETS or not self.data.simulated

    @cached_property
    def _squared_length(self) -> float:
        """A scaled row's: 1 for each number, and a little less for each column of categories."""
        columns = self.data.schema.columns
        variances = (
            1 - 1 / c.value_width if c.categories else float(c.kind == "number") for c in columns
        )
        return max(sum(variances), 1) if columns else 0

    def form(self, config: Config) -> DataFacts:
        """Return what a model's family may know of the data."""
        shape, classes = self.data.schema.shape or (config.dimension,), self.data.schema.classes
        return DataFacts(shape, len(classes), self.is_own, self._squared_length)


class Default(NamedTuple):
    """A key, what its `auto` is in words, and the same as a function."""

    key: str
    words: str
    value: Callable[[Config, Facts], Value]


def _of_family(key: str, otherwise: Value, config: Config, facts: Facts) -> Value:
    family = config.family
    if config.is_private:
        steps = family.private_steps(config, facts.form(config))
        if (value := private_default(key, config, steps, facts.data)) is not None:
            return value
    return {**family.defaults, **family.defaults_for(config, facts.form(config))}.get(
        key, otherwise
    )


def _by_family(key: str, otherwise: Value, exceptions: str = "") -> Default:
    """Return the row of a key that each family has its own default for."""
    models: dict[Value, list[str]] = {}
    for name, family in FAMILIES.items():
        if key in family.defaults:
            models.setdefault(family.defaults[key], []).append(f"`{name}`")
    listed = [f"{spell(value)} for {', '.join(names)}" for value, names in models.items()]
    last = "the model's own start" if otherwise == "auto" else spell(otherwise)
    words = "; ".join([*listed, f"otherwise {last}" if listed else last]) + exceptions
    return Default(key, words, lambda config, facts: _of_family(key, otherwise, config, facts))


def _weights(config: Config, facts: Facts) -> str:
    is_unequal = is_split(config.partition) and config.partition != "classes"
    by_size = facts.is_own if config.partition == "natural" else is_unequal
    return "size" if by_size and not config.n else "uniform"


def _solver(config: Config, facts: Facts) -> Value:
    if not config.family.algorithm or (facts.asks_for_sgd and config.family.has_sgd):
        return "sgd"
    return _of_family("solver", "exact", config, facts)


def _secure_sums(config: Config, facts: Facts) -> bool:
    sites = [site for site in facts.data.descriptions if not site.unseen]
    return any(s.secure_sums or (s.has_policy and facts.needs_secure_sums) for s in sites)


def _baselines(config: Config, facts: Facts) -> bool:
    are_few = config.partition == "natural" and 1 < int(config.K) <= _MOST_BASELINE_CLIENTS
    are_possible = config.unseen != "each" and not (config.secure_sums or config.holds_nothing_out)
    are_possible &= not facts.spec.is_private
    return facts.is_own and are_few and config.family.gets_baselines and are_possible


_ON_A_TABLE = ". Your own table has [its own](data-reference.md#defaults-for-your-table)"
_PRIVATE = ", and so has [`epsilon`](privacy.md#defaults)"
_EPOCHS = _by_family(
    "epochs", Training.epochs, ". It is 1 under `schedule=epochs`" + _ON_A_TABLE + _PRIVATE
)


_LR = _by_family(
    "lr",
    Training.lr,
    ". It is 0.001 under Adam, and for `mlp` 0.01 above 1,000 inputs" + _ON_A_TABLE + _PRIVATE,
)


def _lr(config: Config, facts: Facts) -> Value:
    """A family's step size goes with the family's own optimizer."""
    if config.optimizer != "sgd" and config.family.defaults.get("optimizer", "sgd") == "sgd":
        return 0.001
    return _LR.value(config, facts)


def _epochs(config: Config, facts: Facts) -> Value:
    """Return 1 under `schedule=epochs`, where each row comes back in every round."""
    is_one = config.schedule == "epochs" and not config.is_private
    return 1 if is_one else _EPOCHS.value(config, facts)


TABLE = (
    _by_family(
        "R",
        USUAL_ROUNDS,
        ", or fewer if the smallest client has too few rows for so many shards. "
        "Under `epsilon` it is 1, unless another key needs rounds",
    ),
    _by_family("passes", 1, ". Where `epsilon` has set R to 1, it is 10, or 40 for a network"),
    Default(
        "classes",
        "`none` for a model that predicts a number; for the SVM, `1 vs 6` on MNIST and 0 to 4 "
        "against 5 to 9 on digits; otherwise `all`",
        lambda _, facts: facts.spec.classes,
    ),
    Default(
        "partition",
        "`natural` where the data name clients, and otherwise `iid`",
        lambda _, facts: "natural" if facts.data.clients else "iid",
    ),
    Default(
        "n",
        "100 for the named data sets, if they have that many, and otherwise 0. It is 0 for "
        "partitions that divide all rows, and under `dirichlet` what the rarest class allows",
        lambda config, facts: facts.clients.usual_n(config),
    ),
    Default(
        "K",
        "every client that your own data name, and otherwise 10, or as many as the rows allow; "
        "under `held-out=0` one",
        lambda config, facts: facts.clients.usual_K(config),
    ),
    Default(
        "weights",
        "`size`, so that rows count the same, but `uniform` for the named data sets' own clients",
        _weights,
    ),
    Default(
        "solver",
        "`exact`, unless a key asks for something that only SGD does. For `logistic` it also "
        "needs a table, and at most 500 coefficients",
        _solver,
    ),
    _EPOCHS._replace(value=_epochs),
    _by_family("optimizer", Training.optimizer),
    _by_family("depth", Training.depth),
    _by_family("batch-size", Training.batch_size, ". Under `epsilon` a batch is the whole shard"),
    _by_family("anneal", Training.anneal, _ON_A_TABLE),
    _by_family(
        "weight-decay",
        Training.weight_decay,
        ". For `trees` it is 3, and 10 if they predict a number",
    ),
    _by_family("intercept", Training.intercept, ". On your own data it is true"),
    _by_family("init", Training.init),
    _by_family("kernel", Training.kernel, _ON_A_TABLE),
    Default(
        "gamma",
        "1 / inputs" + _ON_A_TABLE,
        lambda c, facts: _of_family("gamma", 1 / math.prod(facts.form(c).shape), c, facts),
    ),
    Default(
        "row-clip",
        "[the model's own](privacy.md#defaults)",
        lambda config, facts: _of_family("row-clip", 0.0, config, facts),
    ),
    _LR._replace(value=_lr),
    Default(
        "augment",
        "true on `cifar10`",
        lambda config, _: config.dataset == "cifar10" and not config.family.is_light,
    ),
    Default(
        "secure-sums",
        "true if a site's policy requires them, as every policy does for `trees`",
        _secure_sums,
    ),
    Default(
        "baselines",
        "true for linear models and `mlp` on your own data with up to 20 clients, without secure "
        "sums or `epsilon`",
        _baselines,
    ),
    Default(
        "intervals",
        "`pool` for the named data sets, and otherwise `corrected`",
        lambda _, facts: "corrected" if facts.is_own else "pool",
    ),
)
"""In the order in which they are filled in, so a row may read the keys above it."""


def with_defaults(config: Config, facts: Facts) -> tuple[Config, dict[str, Value]]:
    """Return a setting with its defaults filled in, and what each key's default is."""
    defaults = {}
    for key, _, value in TABLE:
        defaults[key] = value(config, facts)
        if config[key] in ("auto", "scale"):
            config = config.updated({key: defaults[key]})
    return config, defaults
