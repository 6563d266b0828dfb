"""Turning each combination of keys into a setting that can run: no 'auto' left, nothing ignored."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from clients.learners.registry import NETWORKS
from clients.protocol.algorithm import Algorithm
from clients.protocol.errors import InputError
from clients.protocol.plugins import build
from clients.protocol.rules import LATEST_RULES
from clients.protocol.specs import REGRESSION, SYNTHETIC, DataSpec, Deal, Options, Plugin, Training
from fedgen_flwr.config import catalogue, held_out
from fedgen_flwr.config.catalogue import DEFAULTS, KEYS, Value
from fedgen_flwr.config.defaults import auto_values, coefficients
from fedgen_flwr.config.keys import MOST_ROUNDS, Config
from fedgen_flwr.config.membership import Membership
from fedgen_flwr.config.requirements import SGD_ONLY
from fedgen_flwr.config.sweeps import Keys
from strategies.data_summary import DataSummary

T = TypeVar("T")
_MOST_NEWTON = 2000
_SVM_CLASSES = {"mnist": "1 vs 6", "digits": "0,1,2,3,4 vs 5,6,7,8,9"}


@dataclass(frozen=True)
class Setting:
    """A resolved combination of keys.

    Attributes:
        labels: Its columns in the tables; None under another plug-in's own key.
        chosen: The keys whose value is the user's choice, and neither the default nor `auto`'s.
        all_rows: Whether a client trains on all its rows in each round.
        left_out: The client that `unseen=each` keeps out of this setting.
        floor: If some named clients were too small to be drawn, all that were have more rows.
        set_by_sweep: The keys whose `auto` would become something else, were it run alone.
    """

    config: Config
    labels: dict[str, Value | None]
    chosen: frozenset[str]
    training: Training
    deal: Deal
    algorithm: Plugin
    all_rows: bool
    left_out: str = ""
    floor: int = 0
    set_by_sweep: tuple[str, ...] = ()


def pick(kind: type[T], config: Config, **replaced: object) -> T:
    """Build a dataclass from the keys that are named like its fields."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    values = {name: getattr(config, name) for name in names if name not in replaced}
    return kind(**values, **replaced)


def own_options(config: Config, *, built_in: bool = False) -> Options:
    """Return the values of plug-ins' own keys. Those in `KEYS` never fill a user's dataclass."""
    extra = (config.model_extra or {}).items()
    own = [(name, value) for name, value in extra if built_in or name not in KEYS]
    return tuple((name.replace("-", "_"), value) for name, value in own)


def plugin(config: Config, key: str, name: str) -> Plugin:
    """Return the plug-in that a key names, with its own keys' values."""
    reference = catalogue.reference(key, name)
    return Plugin(key, reference, own_options(config, built_in=reference != name))


def data_spec(configs: Sequence[Config]) -> DataSpec:
    """Return how the nodes are to read their data. All settings share it."""
    config, models = configs[0], {config.model for config in configs}
    classes = config.classes
    if classes == "auto":
        classes = REGRESSION if "linear" in models or config.dataset == SYNTHETIC else "all"
        if models == {"svm"} and not config.sites:
            classes = _SVM_CLASSES.get(config.dataset, classes)
    classifiers = [model for model in ("svm", "logistic") if model in models]
    if "linear" in models and (classifiers or classes != REGRESSION):
        raise InputError(
            "model='linear' is a regression, and goes with neither a classifier nor classes. For a "
            "linear classifier, set model=logistic, or model=svm features=0."
        )
    if classifiers and classes == REGRESSION:
        raise InputError(
            f"model={classifiers[0]!r} tells classes apart, and this is a regression. Set "
            "model=linear."
        )
    if classes != REGRESSION and config.dataset == SYNTHETIC:
        raise InputError(f"classes={classes!r} does not go with a regression. Leave classes out.")
    rules = LATEST_RULES if config.rules == "auto" else config.rules
    return pick(DataSpec, config, classes=classes, rules=rules)


def resolve(keys: Keys, data: DataSpec, data_summary: DataSummary) -> list[Setting]:
    """Resolve and check every combination of the keys."""
    configs = keys.settings()
    if len(classes := data_summary.schema.classes) == 1:
        raise InputError(f"The data have only the class {classes[0]!r}. Check label-column.")
    sgd_keys = _sgd_keys(configs, data)
    if sgd_keys and keys.given.get("solver") == ("exact",):
        raise InputError(
            f"{sgd_keys[0]} has no meaning for solver=exact. Set solver=sgd, or leave it out."
        )
    membership, settings = Membership(configs, data_summary), []
    for given in configs:
        config = membership.resolve(given)
        autos = auto_values(config, data_summary, sgd=bool(sgd_keys)) | _algorithms_autos(config)
        chosen = {k for k in keys.given if given[k] not in (DEFAULTS.get(k), autos.get(k), None)}
        by_sweep = _set_by_sweep(config, autos, data, data_summary)
        resolved = {
            key: value for key, value in autos.items() if config[key] in ("auto", "scale", None)
        }
        values = config.model_dump(by_alias=True) | resolved | {"classes": data.classes}
        config = Config.model_validate(values)
        _check_schedule(config)
        _check_training(config, data_summary)

        steps = config.steps if config.schedule == "steps" else 0
        users_code = ":" in config.model + config.local
        options = own_options(config) if users_code else ()
        training = pick(Training, config, steps=steps, options=options)
        deal = _deal(config)
        algorithm = plugin(config, "strategy", config.strategy)
        if config.solver == "exact" and config.model in catalogue.EXACT_SOLVERS:
            penalty = (("weight_decay", training.weight_decay),)
            algorithm = Plugin("solver", catalogue.EXACT_SOLVERS[config.model], penalty)
        all_rows = build(algorithm, Algorithm).all_rows or config.schedule == "epochs"
        held_out.refuse_misfit(config, all_rows=all_rows)
        membership.check_shards(config, all_rows=all_rows)
        labels = {key.replace("-", "_"): config[key] for key in ("K", "n", "R", *keys.swept)}
        setting = Setting(config, labels, frozenset(chosen), training, deal, algorithm, all_rows)
        setting = replace(setting, floor=membership.floor(config), set_by_sweep=by_sweep)
        for name in membership.left_out_in_turn(config):
            own = labels | ({"left_out": name} if name else {})
            settings.append(replace(setting, labels=own, left_out=name))
    _spell_mixed_labels(settings)
    if len({tuple(setting.labels.values()) for setting in settings}) < len(settings):
        raise InputError(
            f"Two values of the swept {', '.join(keys.swept)} come to the same. Drop one."
        )
    return settings


def _spell_mixed_labels(settings: Sequence[Setting]) -> None:
    """Give each column of the tables one type, also under a sweep such as held-out=0.3,plan."""
    for key in settings[0].labels:
        own = [setting.labels for setting in settings if setting.labels[key] is not None]
        if any(isinstance(labels[key], str) for labels in own):
            for labels in own:
                labels[key] = str(labels[key])


def _sgd_keys(configs: Sequence[Config], data: DataSpec) -> list[str]:
    """Return the keys by which these settings ask for SGD in place of an exact solver."""
    keys = [key for key in SGD_ONLY if any(config[key] != DEFAULTS[key] for config in configs)]
    # Newton's method takes a penalty.
    return [key for key in keys if key != "weight-decay" or data.classes == REGRESSION]


def _set_by_sweep(
    config: Config, autos: dict[str, Value], data: DataSpec, data_summary: DataSummary
) -> tuple[str, ...]:
    alone = auto_values(config, data_summary, sgd=bool(_sgd_keys([config], data)))
    differs = {
        "solver": config.solver == "auto" and alone["solver"] != autos["solver"],
        "classes": data_spec([config]).classes != data.classes,
    }
    return tuple(key for key in differs if differs[key])


def _deal(config: Config) -> Deal:
    n, spare = int(config.n), None
    if n and held_out.n_is_a_budget(config):
        n = held_out.training_rows([n] * int(config.K), config)[0]
        spare = int(config.n) - n
    return pick(
        Deal,
        config,
        n=n,
        unseen=0 if config.unseen == "each" else config.unseen,
        validation=config.validates,
        spare=spare,
        holds_out=config.held_out != "checkpoint",
        in_time=bool(config.time_column or config.drift),
    )


def _algorithms_autos(config: Config) -> dict[str, Value]:
    """Return the defaults of a built-in algorithm's keys."""
    if config.strategy not in catalogue.BUILT_IN["strategy"]:
        return {}
    return {
        name: key.default for name, key in catalogue.keys_of("strategy", config.strategy).items()
    }


def _check_schedule(config: Config) -> None:
    if config.R * config.passes > MOST_ROUNDS:
        raise InputError(
            f"R × passes is {config.R * config.passes:,} rounds, and the limit is {MOST_ROUNDS:,}. "
            "Lower one of them."
        )
    if config.schedule == "steps" and config.steps < config.R:
        raise InputError(
            f"steps={config.steps} cannot be cut into R={config.R} rounds. Raise steps, or lower R."
        )
    if config.schedule != "shards" and config.passes > 1:
        instead = "steps" if config.schedule == "steps" else "R"
        raise InputError(f"passes={config.passes} needs schedule=shards. Raise {instead} instead.")


def _check_training(config: Config, data_summary: DataSummary) -> None:
    shrinkage = float(config.lr) * (float(config.weight_decay) + config.proximal)
    if config.model == "svm" and shrinkage >= 1:
        raise InputError(
            f"lr × (weight-decay + proximal) is {shrinkage:g}, so a step would overshoot. Bring "
            "it below 1."
        )
    if config.model == "linear" and config.solver == "exact" and len(data_summary.schema.shape) > 1:
        raise InputError("solver='exact' is for tables, and these are images. Set solver=sgd.")
    size = coefficients(data_summary.schema)
    if config.model == "logistic" and config.solver == "exact" and size > _MOST_NEWTON:
        raise InputError(
            f"solver='exact' takes up to {_MOST_NEWTON:,} coefficients, and this model has "
            f"{size:,}. Set solver=sgd."
        )
    if config.error_tolerance and data_summary.schema.classes:
        raise InputError("error-tolerance is for a regression. Leave it out, or set model=linear.")
    if config.target_sensitivity and len(data_summary.schema.classes) != 2:
        raise InputError("target-sensitivity needs two classes. Leave it out, or set classes.")
    is_table = data_summary.schema.classes and data_summary.descriptions[0].scaling is None
    if config.class_weight != "none" and not is_table:
        raise InputError("class-weight is for a table with classes. Leave it out.")
    if config.init == "sphere" and config.model in NETWORKS:
        raise InputError("init='sphere' is for the SVM and `linear`. Leave init out for a network.")
    if config.device.startswith("cuda") and config.is_linear:
        raise InputError(
            f"device={config.device!r}: model={config.model!r} runs on the CPU. Leave device out."
        )


def resolved_keys(keys: Keys, settings: Sequence[Setting], idle: set[str]) -> Keys:
    """Return all keys, each 'auto' replaced by what it became where that is one value.

    Keys that are `idle` stay as they were given, since a value for them would be refused.
    """
    if keys.given.get("held-out", (DEFAULTS["held-out"],)) != (DEFAULTS["held-out"],):
        idle = idle | {"n"}  # with n filled in, held-out would have no effect
    given = {name: (default,) for name, default in DEFAULTS.items()} | keys.given
    for name in DEFAULTS.keys() - idle - set(keys.swept):
        values = {setting.config[name] for setting in settings} - {None}
        if len(values) == 1 and KEYS[name].shapes:
            given[name] = tuple(values)
    if not keys.references():  # whose own keys may have the same names
        for name in catalogue.OWN_KEYS.keys() - given.keys():
            if values := {setting.config[name] for setting in settings} - {None}:
                given[name] = tuple(values)
    return Keys(given)
