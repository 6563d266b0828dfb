"""What `auto` becomes: one table, from which the reference page takes its words too."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clients.learners.family import DataFacts, PrivateSteps, rounded
from clients.protocol.accounting import delta_for, mu_for
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec
from clients.protocol.model import Training
from clients.protocol.run import Partition
from fedgen_flwr.config.catalogue import Value
from fedgen_flwr.config.keys import USUAL_HELD_OUT, USUAL_ROUNDS, Config
from fedgen_flwr.config.membership import Membership
from strategies.data_summary import DataSummary

_MOST_BASELINE_CLIENTS = 20


@dataclass(frozen=True)
class Facts:
    """All that a setting depends on beside its own keys.

    Attributes:
        clients: Who can take part, which follows from the study's largest n.
        asks_for_sgd: Whether some setting has a key that only SGD acts on.
        needs_secure_sums: Whether some setting's model does, under a policy.
        has_frozen_layers: Whether the first model's file has them.
        count_rows: Returns [trials, clients, classes] for a split.
    """

    spec: DataSpec
    data: DataSummary
    clients: Membership
    asks_for_sgd: bool
    needs_secure_sums: bool
    has_frozen_layers: bool
    count_rows: Callable[[Partition, int], Array]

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
        return DataFacts(shape, len(classes), self.clients.is_own, self._squared_length)


class Default(NamedTuple):
    """What a key's `auto` is.

    Attributes:
        words: For the reference page, which puts each family's own value in place of `{}`.
        rule: The same as a function. Without one, the model's family decides.
    """

    words: str = "{}"
    rule: Callable[[Config, Facts], Value] | None = None


FALLBACKS = {name.replace("_", "-"): value for name, value in vars(Training()).items()}
"""The defaults of a family that has none of its own."""
FALLBACKS |= {"R": USUAL_ROUNDS, "solver": "exact", "row-clip": 0.0}


def _of_family(key: str, config: Config, facts: Facts) -> Value:
    family, form = config.family, facts.form(config)
    if config.is_private:
        steps = family.private_steps(config, form)
        if (value := _private_default(key, config, steps, facts.data)) is not None:
            return value
    usual = {**FALLBACKS, "gamma": 1 / math.prod(form.shape), **family.defaults}
    return family.defaults_for(config, form).get(key, usual[key])


def _private_default(
    key: str, config: Config, steps: PrivateSteps, data: DataSummary
) -> Value | None:
    """Return a key's default, or None if `epsilon` does not change it.

    It follows from public facts: the counts of rows, and the keys above it in the table.
    """
    K = max(config.K, 1)  # a setting that has no client is refused later
    drawn = config.per_round or K
    owners = len(data.clients) if config.has_named_clients else 0
    n = max(config.n or (1 - USUAL_HELD_OUT) * data.rows / (owners or K), 1)
    # The rows of a client's round, and in how many rounds a row trains.
    shard, visits = n * K / drawn / config.R, config.passes
    if config.schedule == "epochs":
        shard, visits = n, math.ceil(config.R * drawn / K)

    def noise_per_step_size(batch_size: int, clip: float, anneal: float) -> float:
        """Return the deviation that the noise adds to each final parameter, at lr=1."""
        batches = math.ceil(shard / batch_size)
        count = config.total_rounds * config.epochs * batches
        mu = mu_for(config.epsilon, delta_for(round(K * n)))
        multiplier = math.sqrt(config.epochs * visits) / mu
        in_a_step = clip * multiplier / (shard / batches) / math.sqrt(drawn)
        mean_square = 1 if anneal == 1 else (anneal**2 - 1) / (2 * math.log(anneal))
        return in_a_step * math.sqrt(count * mean_square) / (1 - config.momentum)

    if key == "batch-size":
        # The whole shard, since sampling earns no credit; or less, to take more steps. That costs
        # no privacy, but in B batches the final model has B^1.5 times the noise.
        whole = config.n or data.rows
        noise = steps.most_lr * noise_per_step_size(whole, steps.clip, steps.anneal)
        batches = min(math.floor((steps.noise / noise) ** (2 / 3)), steps.most_batches)
        return math.ceil(shard / batches) if batches > 1 else whole
    if key == "lr":
        noise = noise_per_step_size(config.batch_size, config.row_clip, config.anneal)
        return rounded(min(steps.noise / noise, steps.most_lr))
    others: dict[str, Value] = {
        "solver": "sgd",
        "epochs": math.ceil(steps.steps / visits),
        "anneal": steps.anneal,
        "row-clip": rounded(steps.clip),
    }
    return others.get(key)


def _lr(config: Config, facts: Facts) -> Value:
    """A family's step size goes with the family's own optimizer."""
    if config.optimizer != "sgd" and config.family.defaults.get("optimizer", "sgd") == "sgd":
        return 0.001
    return _of_family("lr", config, facts)


def _epochs(config: Config, facts: Facts) -> Value:
    """Return 1 under `schedule=epochs`, where each row comes back in every round."""
    is_one = config.schedule == "epochs" and not config.is_private
    return 1 if is_one else _of_family("epochs", config, facts)


def _weights(config: Config, facts: Facts) -> str:
    is_unequal = config.is_split and config.partition != "classes"
    by_size = facts.clients.is_own if config.has_named_clients else is_unequal
    return "size" if by_size and not config.n else "uniform"


def _solver(config: Config, facts: Facts) -> Value:
    if not config.family.algorithm or (facts.asks_for_sgd and config.family.has_sgd):
        return "sgd"
    return _of_family("solver", config, facts)


def _secure_sums(config: Config, facts: Facts) -> bool:
    sites = [site for site in facts.data.descriptions if not site.unseen]
    return any(s.secure_sums or (s.has_policy and facts.needs_secure_sums) for s in sites)


def _baselines(config: Config, facts: Facts) -> bool:
    are_few = config.has_named_clients and 1 < config.K <= _MOST_BASELINE_CLIENTS
    are_possible = config.unseen != "each" and not (config.secure_sums or config.holds_nothing_out)
    are_possible &= not facts.spec.is_private
    return facts.clients.is_own and are_few and config.family.gets_baselines and are_possible


_ON_A_TABLE = ". Your own table has [its own](models.md#defaults-for-your-table)"
_PRIVATE = ", and so has [`epsilon`](privacy.md#defaults)"


TABLE = {
    # `Config.of` has filled in these two.
    "R": Default(
        "{}, or fewer if the smallest client has too few rows for so many shards. "
        "Under `epsilon` it is 1, unless another key needs rounds",
        lambda config, _: config.R,
    ),
    "passes": Default(
        "1. Where `epsilon` has set R to 1, it is 10, or 40 for a network",
        lambda config, _: config.passes,
    ),
    "classes": Default(
        "`none` for a model that predicts a number; for the SVM, `1 vs 6` on MNIST and 0 to 4 "
        "against 5 to 9 on digits; otherwise `all`",
        lambda _, facts: facts.spec.classes,
    ),
    "partition": Default(
        "`natural` where the data name clients, and otherwise `iid`",
        lambda _, facts: "natural" if facts.data.clients else "iid",
    ),
    "n": Default(
        "100 for the named data sets, if they have that many, and otherwise 0. It is 0 for "
        "partitions that divide all rows, and under `dirichlet` what the rarest class allows",
        lambda config, facts: facts.clients.usual_n(config),
    ),
    "K": Default(
        "every client that your own data name, and otherwise 10, or as many as the rows allow; "
        "under `held-out=0` one",
        lambda config, facts: facts.clients.usual_K(config),
    ),
    "weights": Default(
        "`size`, so that rows count the same, but `uniform` for the named data sets' own clients",
        _weights,
    ),
    "solver": Default(
        "`exact`, unless a key asks for something that only SGD does. For `logistic` it also "
        "needs a table, and at most 500 coefficients",
        _solver,
    ),
    "epochs": Default("{}. It is 1 under `schedule=epochs`" + _ON_A_TABLE + _PRIVATE, _epochs),
    "optimizer": Default(),
    "depth": Default(),
    "batch-size": Default("{}. Under `epsilon` it [follows the noise](privacy.md#defaults)"),
    "anneal": Default("{}" + _ON_A_TABLE),
    "weight-decay": Default("{}. For `trees` it is 3, and 10 if they predict a number"),
    "intercept": Default("{}. On your own data it is true"),
    "init": Default(),
    "kernel": Default("{}" + _ON_A_TABLE),
    "gamma": Default("1 / inputs" + _ON_A_TABLE),
    "row-clip": Default("[the model's own](privacy.md#defaults)"),
    "lr": Default(
        "{}. It is 0.001 under Adam. For `mlp` it is 0.01 above 1,000 inputs, and below that 0.03 "
        "on your own images of more than 256 values" + _ON_A_TABLE + _PRIVATE,
        _lr,
    ),
    "augment": Default(
        "true on `cifar10`",
        lambda config, _: config.dataset == "cifar10" and not config.family.is_light,
    ),
    "secure-sums": Default(
        "true if a site's policy requires them, as every policy does for `trees`", _secure_sums
    ),
    "baselines": Default(
        "true for linear models and `mlp` on your own data with up to 20 clients, without secure "
        "sums or `epsilon`",
        _baselines,
    ),
    "intervals": Default(
        "`pool` for the named data sets, and otherwise `corrected`",
        lambda _, facts: "corrected" if facts.clients.is_own else "pool",
    ),
}
"""In the order in which they are filled in, so a row may read the keys above it."""


def default_of(key: str, config: Config, facts: Facts) -> Value:
    """Return what a key's `auto` becomes, in a setting whose earlier keys are filled in."""
    rule = TABLE[key].rule
    return rule(config, facts) if rule else _of_family(key, config, facts)


def with_defaults(config: Config, facts: Facts) -> tuple[Config, dict[str, Value]]:
    """Return a setting with its defaults filled in, and what each key's default is."""
    defaults = {}
    for key in TABLE:
        defaults[key] = default_of(key, config, facts)
        if config[key] in ("auto", "scale"):
            config = config.updated({key: defaults[key]})
    return config, defaults
