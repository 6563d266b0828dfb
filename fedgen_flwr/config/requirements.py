"""Keys that do not go with each other, or with the data: one table, checked in its order.

`idle_keys.py` has the keys that would have no effect, and `membership.py` what depends on counts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from clients.protection.policy import FEWEST_PARTIES
from clients.protocol.data import SYNTHETIC
from clients.protocol.errors import InputError
from clients.protocol.run import is_split
from fedgen_flwr.config.defaults import Facts
from fedgen_flwr.config.dictionary import read_dictionary
from fedgen_flwr.config.held_out import n_is_a_budget
from fedgen_flwr.config.keys import MOST_ROUNDS, Config


class Refusal(NamedTuple):
    """When a setting with its defaults is refused, and the message. That can name any key."""

    applies: Callable[[Any, Facts], object]
    message: str


def _is_named(config: Config) -> bool:
    return config.partition == "natural"


def _classes(facts: Facts) -> int:
    return len(facts.data.schema.classes)


def _measures_new_rows(c: Config, facts: Facts) -> bool:
    keys = (c.unseen, c.baselines, c.time_column, c.personalise, c.target_sensitivity)
    has_others = c.population == "test" or facts.clients.fixed_unseen
    return bool(c.trials * c.repeats > 1 or any(keys) or has_others)


def _leaves_out_some(config: Config, facts: Facts) -> bool:
    training = len(facts.data.clients) - len(facts.clients.fixed_unseen)
    return _is_named(config) and training != config.K


_MOST_PARTIES = 100
_EVERY_TOTAL = (
    "Secure sums need every site in every total, since two totals give away their difference."
)

_NOT_PRIVATE: dict[str, Callable[[Any], object]] = {
    "model={c.model}, which is fitted from exact sums": lambda c: not c.family.has_sgd,
    "solver=exact, whose sums have no noise": lambda c: c.solver == "exact",
    "schedule=steps, which has no fixed number of steps for a row": lambda c: c.schedule == "steps",
    "partition={c.partition}, where a row's client depends on other rows' labels": (
        lambda c: c.partition not in ("iid", "natural", "unequal")
    ),
    "time-column, where a row's shard depends on other rows' times": (
        lambda c: c.time_column or c.drift
    ),
    "class-weight, which repeats a row by its label": lambda c: c.class_weight != "none",
    "target-sensitivity, whose threshold comes from rows without noise": (
        lambda c: c.target_sensitivity
    ),
    "local={c.local}, whose steps FedGen cannot clip row by row": lambda c: c.local,
    "normalisation=estimate, which reads the rows without noise": (
        lambda c: c.normalisation == "estimate"
    ),
    "optimizer={c.optimizer}, since private steps are those of SGD": lambda c: c.optimizer != "sgd",
    "personalise, which trains without noise": lambda c: c.personalise,
    "baselines, which train without noise": lambda c: c.baselines,
    "contraction, whose two runs would have to share their noise": lambda c: c.contraction,
}


def _not_private(what: str, applies: Callable[[Any], object]) -> Refusal:
    message = f"epsilon does not go with {what}. Leave one of the two out."
    return Refusal(lambda config, _: config.is_private and applies(config), message)


TABLE = (
    *(_not_private(*pair) for pair in _NOT_PRIVATE.items()),
    Refusal(
        lambda c, facts: c.is_private and facts.data.schema.columns and not c.dictionary,
        "On a table, epsilon needs a data dictionary, or the model's file would hold exact means "
        "and categories. Draft one with `fedgen dictionary TABLE > dictionary.toml`, check it, set "
        "public = true in it, and add dictionary=dictionary.toml.",
    ),
    Refusal(
        lambda c, _: c.is_private and c.dictionary and not read_dictionary(c.dictionary).is_public,
        "dictionary={c.dictionary} is not marked as public, and epsilon does not cover it. Check "
        "that its ranges and categories may be published, and then set public = true in it.",
    ),
    Refusal(
        lambda c, facts: c.is_private and facts.data.reserves and not c.dictionary,
        "Under epsilon nothing may be scaled by the rows, as images of 16 bits are. Save them as "
        "uint8, or scale them yourself by public constants and save them as floats.",
    ),
    Refusal(
        lambda c, facts: c.is_private and facts.is_own and not facts.spec.names_classes,
        "Under epsilon the classes must not follow from the rows. List them in the key classes, "
        "as in classes=cat,dog.",
    ),
    Refusal(
        lambda c, _: c.shard_size and c.n != c.R * c.shard_size,
        "n={c.n} and shard-size={c.shard_size} both set n. Give one.",
    ),
    Refusal(
        lambda c, facts: _is_named(c) and not facts.data.clients,
        "partition='natural' needs data that name clients. Set client-column.",
    ),
    Refusal(
        lambda c, _: _is_named(c) and c.population == "test",
        "population='test' would measure named clients on rows that are not theirs. Leave it out, "
        "or set partition=iid.",
    ),
    Refusal(
        lambda c, facts: not _is_named(c) and not facts.data.simulated,
        "partition={c.partition!r} would move rows between sites. Leave it out.",
    ),
    Refusal(
        lambda c, facts: not _is_named(c) and (c.unseen == "each" or facts.clients.fixed_unseen),
        "Leaving out named clients needs partition=natural. Set client-column.",
    ),
    Refusal(
        lambda c, facts: c.partition == "dirichlet" and not (c.n and _classes(facts)),
        "partition='dirichlet' needs classes, and an n above 0. Leave out n or partition.",
    ),
    Refusal(
        lambda c, facts: (
            (c.partition in ("dirichlet-split", "classes") and not _classes(facts))
            or (is_split(c.partition) and c.dataset == SYNTHETIC)
        ),
        "partition={c.partition!r} needs data with classes. Leave it out.",
    ),
    Refusal(
        lambda c, _: not _is_named(c) and c.noisy_clients and c.K * (c.noisy_clients + 1e-12) < 1,
        "noisy-clients={c.noisy_clients:g} of K={c.K} clients is less than one client. Raise one "
        "of them.",
    ),
    Refusal(
        lambda c, _: c.population == "test" and c.unseen,
        "population='test' with unseen clients would report the difference between two splits as "
        "a participation gap. Leave one of them out.",
    ),
    Refusal(
        lambda c, facts: c.population == "test" and facts.data.descriptions[0].test_rows < c.K,
        "population='test' needs a test row for each of K={c.K} clients, and the test split has "
        "{data.descriptions[0].test_rows}. Leave population out.",
    ),
    Refusal(
        lambda c, _: c.R * c.passes > MOST_ROUNDS,
        f"R={{c.R}} and passes={{c.passes}} make too many rounds; the limit is {MOST_ROUNDS:,}. "
        "Lower one of them.",
    ),
    Refusal(
        lambda c, _: c.schedule == "steps" and c.steps < c.R,
        "steps={c.steps} cannot be cut into R={c.R} rounds. Raise steps, or lower R.",
    ),
    Refusal(
        lambda c, _: c.schedule == "steps" and c.passes > 1,
        "passes={c.passes} needs schedule=shards. Raise steps instead.",
    ),
    Refusal(
        lambda c, _: c.schedule == "epochs" and c.passes > 1,
        "passes={c.passes} needs schedule=shards. Raise R instead.",
    ),
    Refusal(
        lambda c, _: c.per_round > c.K > 0,
        "per-round={c.per_round} is more than K={c.K}. Lower it.",
    ),
    Refusal(
        lambda c, _: c.schedule != "epochs" and 0 < c.per_round * c.R < c.K,
        "With per-round={c.per_round} and R={c.R}, some of K={c.K} clients would never train. "
        "Raise one of them, or set schedule=epochs for rounds in which the drawn clients train on "
        "all their rows.",
    ),
    Refusal(
        lambda c, facts: c.error_tolerance and _classes(facts),
        "error-tolerance is for a regression. Leave it out, or set model=linear.",
    ),
    Refusal(
        lambda c, facts: c.target_sensitivity and _classes(facts) != 2,
        "target-sensitivity needs two classes. Leave it out, or set classes.",
    ),
    Refusal(
        lambda c, facts: c.class_weight != "none" and not (_classes(facts) and facts.data.reserves),
        "class-weight is for a table with classes. Leave it out.",
    ),
    Refusal(
        lambda c, _: c.init == "sphere" and c.family.needs_torch,
        "init='sphere' is for the SVM and `linear`. Leave init out for a network.",
    ),
    Refusal(
        lambda c, _: c.device.startswith("cuda") and c.family.is_light,
        "device={c.device!r}: model={c.model!r} runs on the CPU. Leave device out.",
    ),
    Refusal(
        lambda c, _: c.solver == "sgd" and not c.family.has_sgd,
        "model={c.model!r} is fitted by its own algorithm alone. Leave solver out.",
    ),
    Refusal(
        lambda c, _: n_is_a_budget(c) and c.population == "test",
        "held-out={c.held_out} certifies on the clients' own rows. Leave population out.",
    ),
    Refusal(
        lambda c, _: c.time_column and c.partition == "dirichlet",
        "time-column does not go with partition=dirichlet. Use dirichlet-split.",
    ),
    Refusal(
        lambda c, _: c.held_out == "checkpoint" and (c.time_column or c.drift),
        "held-out=checkpoint cannot certify rows that follow time. Leave one of the two out.",
    ),
    Refusal(
        lambda c, _: c.group_column and c.schedule == "steps",
        "schedule=steps draws single rows, which group-column rules out. Leave schedule out.",
    ),
    Refusal(
        lambda c, facts: c.holds_nothing_out and _measures_new_rows(c, facts),
        "With model={c.model} and held-out=0, one model is fitted on every row, and "
        "nothing is measured on new rows. Leave out trials, repeats, unseen clients, baselines, "
        "population, time-column, personalise, target-sensitivity, and sites that only evaluate.",
    ),
    Refusal(
        lambda c, facts: (
            _is_named(c) and not c.family.makes_predictions and facts.clients.usual_K(c) > c.K
        ),
        "model={c.model} fits the rows of every site, and K={c.K} would leave some out. Leave K "
        "out.",
    ),
    Refusal(
        lambda c, facts: c.holds_nothing_out and c.partition == "iid" and facts.data.rows % c.K,
        "held-out=0 fits on every row, and {data.rows} rows do not make K={c.K} equal clients. "
        "Leave K out, or set partition=unequal.",
    ),
    Refusal(
        lambda c, _: c.secure_sums and (c.unseen or c.unseen_clients),
        f"{_EVERY_TOTAL} Leave out unseen and unseen-clients; a site that only evaluates has "
        "FEDGEN_ROLE=unseen.",
    ),
    Refusal(
        lambda c, _: c.secure_sums and not FEWEST_PARTIES <= c.K <= _MOST_PARTIES,
        f"Secure sums need {FEWEST_PARTIES} to {_MOST_PARTIES} clients that train, and K={{c.K}}. "
        "Change K or sites.",
    ),
    Refusal(
        lambda c, facts: c.secure_sums and (0 < c.per_round < c.K or _leaves_out_some(c, facts)),
        f"{_EVERY_TOTAL} Leave out per-round and K.",
    ),
    Refusal(
        lambda c, _: c.secure_sums and _is_named(c) and c.weights == "uniform" and not c.n,
        "With weights=uniform, each site's rows have a weight of their own, and a total of counts "
        "can then be decoded into each site's count. Leave weights out, or to let all sites count "
        "the same, set n.",
    ),
    Refusal(
        lambda c, _: c.secure_sums and (c.baselines or c.on_missing == "continue"),
        f"{_EVERY_TOTAL} Leave out baselines and on-missing.",
    ),
)


def check_requirements(config: Config, facts: Facts) -> None:
    """Refuse a setting, whose defaults are filled in, at the first row that applies to it."""
    for applies, message in TABLE:
        if applies(config, facts):
            raise InputError(message.format(c=config, data=facts.data))
    if reason := config.family.refusal(config, facts.form(config)):
        raise InputError(reason)
