"""From keys and facts about the data to settings that can run. No node is asked here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.model import Training
from clients.protocol.plugins import load_factory, own_fields
from clients.protocol.run import Partition, Plugin
from fedgen_flwr.adapter import algorithm_of
from fedgen_flwr.config import catalogue, held_out
from fedgen_flwr.config.catalogue import DEFAULTS, KEYS, UNCHANGED, own_options, plugin
from fedgen_flwr.config.defaults import Facts, default_of, with_defaults
from fedgen_flwr.config.idle_keys import SGD_ONLY
from fedgen_flwr.config.keys import USUAL_HELD_OUT, Config
from fedgen_flwr.config.membership import Membership
from fedgen_flwr.config.requirements import check_requirements
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.specs import data_spec, pick
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.config.traits import check_traits
from strategies.data_summary import DataSummary


def resolve(
    keys: Keys,
    data: DataSummary,
    count_rows: Callable[[Partition, int], Array],
    *,
    has_frozen_layers: bool = False,
) -> list[Setting]:
    """Resolve and check every combination of the keys.

    `count_rows` and `has_frozen_layers` are as in `Facts`.
    """
    configs = keys.settings()
    if len(classes := data.schema.classes) == 1:
        remedy = "Check label-column."
        if any(site.has_policy for site in data.descriptions):
            remedy += " A site keeps a rare class's name back, so list all in the key classes."
        raise InputError(f"The data have only the class {classes[0]!r}. {remedy}")
    spec = data_spec(configs)
    sgd_keys = _sgd_keys(configs)
    if sgd_keys and all(c.solver == "exact" or not c.family.has_sgd for c in configs):
        remedy = "Set solver=sgd, or leave it out" if configs[0].family.has_sgd else "Leave it out"
        way = "solver=exact" if configs[0].family.has_sgd else f"model={configs[0].model}"
        raise InputError(f"{sgd_keys[0]} has no meaning for {way}. {remedy}.")
    if len(configs) > 1 and any(config.holds_nothing_out for config in configs):
        raise InputError(
            "held-out=0 and model=effects fit every row, and settings are compared on held-out "
            "rows. Give each key one value, or leave held-out out."
        )
    needs_masks = any(config.family.needs_secure_sums for config in configs)
    clients = Membership(configs, data)
    facts = Facts(spec, data, clients, bool(sgd_keys), needs_masks, has_frozen_layers, count_rows)
    settings = []
    for given in configs:
        setting = _setting(given, keys, facts)
        if R := _rounds_that_fit(setting, keys, facts):
            setting = _setting(given.updated({"R": R}), keys, facts)
            setting = replace(setting, has_fitted_rounds=True)
        check_traits(setting)
        clients.check_shards(setting.config, all_rows=setting.all_rows)
        for name in clients.left_out_in_turn(setting.config):
            labels = setting.labels | ({"left_out": name} if name else {})
            settings.append(replace(setting, labels=labels, left_out=name))
    _spell_mixed_labels(settings)
    if len({tuple(setting.labels.values()) for setting in settings}) < len(settings):
        rounds = [s.config.R for s in settings if s.has_fitted_rounds and s.has_cell_rule]
        why = f", since under min-count the exact solver sets R to {rounds[0]}" if rounds else ""
        raise InputError(
            f"Two values of the swept {', '.join(keys.swept)} come to the same{why}. Drop one."
        )
    return settings


def _setting(given: Config, keys: Keys, facts: Facts) -> Setting:
    filled, defaults = with_defaults(given, facts)
    check_requirements(filled, facts)
    values = facts.clients.counted(filled, takes_all=given["K"] == "auto")
    for owner in (o for o in catalogue.WITH_OWN_KEYS if given[o] in catalogue.BUILT_IN[o]):
        for name, key in catalogue.keys_of(owner, given[owner]).items():
            values[name] = key.default if given[name] in ("auto", None) else given[name]
    config = filled.updated(values)

    training = pick(
        Training,
        config,
        steps=config.steps if config.schedule == "steps" else 0,
        options=own_options(config) if ":" in config.model + config.local else (),
        rounds=config.R if config.family.grows else 0,
        omits_frozen_layers=not facts.has_frozen_layers,
    )
    has_min_count = facts.data.min_count > 1
    algorithm = _algorithm(config, training, has_cell_rule=has_min_count)
    traits = algorithm_of(algorithm)
    # A tree's sums are by node and bin, and no choice of inputs would keep those large.
    sums_inputs = not (traits.trains or config.family.needs_bins)
    chosen = (key for key in keys.given if given[key] not in (DEFAULTS.get(key), defaults.get(key)))
    return Setting(
        config=config,
        labels={key.replace("-", "_"): config[key] for key in ("K", "n", "R", *keys.swept)},
        chosen=frozenset(chosen),
        set_by_sweep=_set_by_sweep(given, filled, facts),
        training=training,
        deal=_deal(config, facts),
        plugin=algorithm,
        algorithm=traits,
        repeats=facts.data.repeats,
        floor=facts.clients.floor(config),
        has_cell_rule=sums_inputs and has_min_count,
    )


def _rounds_that_fit(setting: Setting, keys: Keys, facts: Facts) -> int:
    """Return an R that the algorithm or the smallest client needs, or 0 if R can stay."""
    config = setting.config
    if setting.has_cell_rule and not setting.all_rows:  # a shard's cells would be smaller
        return 1 if config.R > 1 else 0
    fewest = setting.algorithm.fewest_rounds
    if fewest > config.R:
        return fewest
    is_open = keys.given.get("R", ("auto",)) == ("auto",) and not config.shard_size
    if not is_open or setting.all_rows or config.schedule != "shards":
        return 0
    most = facts.clients.most_rounds(
        config, lambda: facts.count_rows(setting.deal, config.trials).sum(axis=2)
    )
    return most if most < config.R else 0


def _algorithm(config: Config, training: Training, *, has_cell_rule: bool) -> Plugin:
    if config.solver == "exact" and config.family.algorithm:
        reference = catalogue.solver_of(config.family, has_cell_rule=has_cell_rule)
        own = own_fields(load_factory("solver", reference))
        options = tuple(pair for pair in vars(training).items() if pair[0] in own)
        return Plugin("solver", reference, options)
    return plugin(config, "strategy", config.strategy)


def _deal(config: Config, facts: Facts) -> Partition:
    """Return the keys by which nodes divide their rows, with `held-out` as counts of rows."""
    n, spare = config.n, held_out.most_spare_rows(config, facts.data.rows)
    if n and config.n_is_a_budget:
        n = held_out.training_rows([n] * config.K, config)[0]
        spare = config.n - n
    elif n and config.secure_sums and config.has_named_clients:
        equal = facts.clients.fewest_rows - n  # so that the pooled rows weigh all sites the same
        spare = min(equal, spare or equal)
    return pick(
        Partition,
        config,
        n=n,
        unseen=0 if config.unseen == "each" else config.unseen,
        validation=config.validates,
        spare=spare,
        holds_out=config.held_out not in ("checkpoint", 0),
        trains_on_slice=config.holds_nothing_out,
        in_time=config.follows_time,
    )


def _sgd_keys(configs: Sequence[Config]) -> list[str]:
    """Return the keys by which these settings ask for SGD in place of an exact solver."""
    configs = [config for config in configs if not config.is_private]
    keys = [key for key in SGD_ONLY if any(config[key] != UNCHANGED[key] for config in configs)]
    if all(c.weight_decay == 0 for c in configs):
        keys = [key for key in keys if key != "weight-decay"]
    families = [config.family for config in configs if config.family.algorithm]
    return [key for key in keys if any(key not in family.solver_keys for family in families)]


def _set_by_sweep(given: Config, filled: Config, facts: Facts) -> tuple[str, ...]:
    """Return the keys whose `auto` would become another value, were the setting run alone."""
    alone = replace(facts, spec=data_spec([given]), asks_for_sgd=bool(_sgd_keys([given])))
    left_open = [key for key in ("solver", "classes") if given[key] == "auto"]
    return tuple(key for key in left_open if default_of(key, filled, alone) != filled[key])


def _spell_mixed_labels(settings: Sequence[Setting]) -> None:
    """Give each column of the tables one type, also under a sweep such as held-out=0.3,plan."""
    for key in settings[0].labels:
        own = [setting.labels for setting in settings if setting.labels[key] is not None]
        if any(isinstance(labels[key], str) for labels in own):
            for labels in own:
                labels[key] = str(labels[key])


def resolved_keys(keys: Keys, settings: Sequence[Setting], idle: frozenset[str]) -> Keys:
    """Return all keys, each 'auto' replaced by what it became where that is one value.

    Keys that are `idle` stay as they were given, since a value for them would be refused.
    """
    if any(setting.config.held_out != USUAL_HELD_OUT for setting in settings):
        idle = (idle | {"n"}) - {"held-out"}  # with n filled in, held-out would have no effect
    given = {name: (default,) for name, default in DEFAULTS.items()} | keys.given
    for name, key in catalogue.DOCUMENTED.items():
        values = tuple({setting.config[name] for setting in settings} - {None})
        if name in KEYS:
            if len(values) == 1 and key.shapes and name not in (*idle, *keys.swept):
                given[name] = values
        elif values and not keys.references():  # a user's plug-in may have a key of that name
            given.setdefault(name, values if len(values) == 1 else ("auto",))
    return Keys(given)
