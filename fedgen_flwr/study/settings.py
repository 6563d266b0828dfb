"""Turning each combination of keys into a setting that can run: no 'auto' left, nothing ignored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from clients.protocol.errors import InputError
from clients.protocol.terms import NAMED_DATASETS, NETWORKS, REGRESSION, SYNTHETIC, DataSpec
from fedgen_flwr.config.keys import LATEST_RULES, Config, trait
from fedgen_flwr.config.sweeps import DEFAULTS, Keys, Value, spell
from fedgen_flwr.study.defaults import is_linear, resolve_autos
from fedgen_flwr.study.membership import Membership
from strategies.census import Census

T = TypeVar("T")
_SVM_CLASSES = {"mnist": "1 vs 6", "digits": "0,1,2,3,4 vs 5,6,7,8,9"}
_SGD_ONLY = (
    "epochs", "batch-size", "lr", "weight-decay", "proximal", "radius", "schedule", "strategy",
    "per-round", "update-noise", "clip", "init", "passes", "anneal",
)  # fmt: skip
_NEEDS: list[tuple[tuple[str, ...], str, Callable[[Config], bool]]] = [
    (("features", "gamma", "margin"), "model=svm", lambda c: c.model not in (*NETWORKS, "linear")),
    (
        ("intercept", "radius", "contraction"),
        "model=svm or linear",
        lambda c: c.model not in NETWORKS,
    ),
    (("anneal",), "model=svm or linear", is_linear),
    (("kernel",), "model=svm and features above 0", lambda c: c.model == "svm" and c.features > 0),
    (("momentum", "local", "augment", "normalisation"), "a network", lambda c: not is_linear(c)),
    (("solver",), "model=linear", lambda c: c.model == "linear"),
    (
        ("dimension", "spread", "label-noise", "tail"),
        f"dataset={SYNTHETIC}",
        lambda c: c.dataset == SYNTHETIC,
    ),
    (("input-noise",), "noisy-clients above 0", lambda c: c.noisy_clients > 0),
    (
        ("held-out",),
        "n=0",
        lambda c: c.n == 0 or (c.n == "auto" and c.dataset not in NAMED_DATASETS),
    ),
    (("alpha",), "partition=dirichlet", lambda c: c.partition == "dirichlet"),
    (("steps",), "schedule=steps", lambda c: c.schedule == "steps"),
    (("epochs", "passes"), "schedule=shards", lambda c: c.schedule == "shards"),
    (
        ("server-lr", "server-momentum"),
        "strategy=fedavgm or fedadam",
        lambda c: c.strategy in ("fedavgm", "fedadam"),
    ),
    (("server-epsilon",), "strategy=fedadam", lambda c: c.strategy == "fedadam"),
]


@dataclass(frozen=True)
class Setting:
    """A resolved combination of keys. `labels` are its columns in the tables.

    If some named clients were too small to be drawn, all that were have over `floor` rows.
    """

    config: Config
    labels: dict[str, Value]
    left_out: str = ""
    floor: int = 0


def value_of(config: Config, key: str) -> Any:
    """Return the value of a key that is spelt with hyphens."""
    return getattr(config, key.replace("-", "_"))


def pick(kind: type[T], config: Config, **replaced: object) -> T:
    """Build a dataclass from the keys that are named like its fields."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    values = {name: getattr(config, name) for name in names if name not in replaced}
    return kind(**values, **replaced)


def data_spec(configs: Sequence[Config]) -> DataSpec:
    """Return how the nodes are to read their data. All settings share it."""
    config, models = configs[0], {config.model for config in configs}
    classes = config.classes
    if classes == "auto":
        classes = REGRESSION if "linear" in models or config.dataset == SYNTHETIC else "all"
        if models == {"svm"} and not config.sites:
            classes = _SVM_CLASSES.get(config.dataset, classes)
    if "linear" in models and ("svm" in models or classes != REGRESSION):
        raise InputError(
            "model='linear' is a regression, and goes with neither model=svm nor classes. For a "
            "linear classifier, set model=svm features=0."
        )
    if "svm" in models and classes == REGRESSION:
        raise InputError(
            "model='svm' tells classes apart, and this is a regression. Set model=linear."
        )
    if classes != REGRESSION and config.dataset == SYNTHETIC:
        raise InputError(f"classes={classes!r} does not go with a regression. Leave classes out.")
    rules = LATEST_RULES if config.rules == "auto" else config.rules
    return pick(DataSpec, config, classes=classes, rules=rules)


def refuse_idle_keys(configs: Sequence[Config]) -> None:
    """Refuse a key that no setting would act on, since the user expects that it does."""
    for keys, needed, applies in _NEEDS:
        if not any(map(applies, configs)):
            for key in keys:
                if given := [v for c in configs if (v := value_of(c, key)) != DEFAULTS[key]]:
                    raise InputError(
                        f"{key}={spell(given[0])} would have no effect: it needs {needed}. "
                        "Set that, or leave the key out."
                    )


def resolve(keys: Keys, data: DataSpec, census: Census) -> list[Setting]:
    """Resolve and check every combination of the keys."""
    configs = keys.settings()
    if len(census.schema.classes) == 1:
        raise InputError(
            f"The data have only the class {census.schema.classes[0]!r}. Check label-column."
        )
    sgd_keys = [k for k in _SGD_ONLY if any(value_of(c, k) != DEFAULTS[k] for c in configs)]
    if sgd_keys and keys.given.get("solver") == ("exact",):
        raise InputError(
            f"{sgd_keys[0]} has no meaning for solver=exact. Set solver=sgd, or leave it out."
        )
    membership = Membership(configs, census)
    settings = []
    for given in configs:
        config = membership.resolve(given)
        autos = resolve_autos(config, census, sgd=bool(sgd_keys))
        config = config.model_copy(update=autos | {"classes": data.classes})
        _check_training(config, census)
        labels = {key: value_of(config, key) for key in ("K", "n", "R", *keys.swept)}
        labels = {key.replace("-", "_"): value for key, value in labels.items()}
        for name in membership.left_out_in_turn(config):
            own = labels | ({"left_out": name} if name else {})
            settings.append(Setting(config, own, name, membership.floor(config)))
    if len({tuple(setting.labels.values()) for setting in settings}) < len(settings):
        raise InputError(
            f"Two values of the swept {', '.join(keys.swept)} come to the same. Drop one."
        )
    return settings


def _check_training(config: Config, census: Census) -> None:
    if config.schedule == "steps" and config.steps < config.R:
        raise InputError(
            f"steps={config.steps} cannot be cut into R={config.R} rounds. Raise steps, or lower R."
        )
    if config.schedule == "steps" and config.passes > 1:
        raise InputError(f"passes={config.passes} needs schedule=shards. Raise steps instead.")
    shrinkage = float(config.lr) * (float(config.weight_decay) + config.proximal)
    if config.model == "svm" and shrinkage >= 1:
        raise InputError(
            f"lr × (weight-decay + proximal) is {shrinkage:g}, so a step would overshoot. Bring "
            "it below 1."
        )
    if config.model == "linear" and config.solver == "exact" and len(census.schema.shape) > 1:
        raise InputError("solver='exact' is for tables, and these are images. Set solver=sgd.")
    if config.init == "sphere" and config.model in NETWORKS:
        raise InputError("init='sphere' is for the SVM and `linear`. Leave init out for a network.")
    if config.device.startswith("cuda") and is_linear(config):
        raise InputError(
            f"device={config.device!r}: model={config.model!r} runs on the CPU. Leave device out."
        )


def resolved_keys(keys: Keys, settings: Sequence[Setting]) -> Keys:
    """Return all keys, each 'auto' replaced by what it became where that is one value."""
    configs = [setting.config for setting in settings]
    idle = {key for names, _, applies in _NEEDS if not any(map(applies, configs)) for key in names}
    if any(config.solver == "exact" for config in configs):
        idle |= set(_SGD_ONLY)
    if keys.given.get("held-out", (DEFAULTS["held-out"],)) != (DEFAULTS["held-out"],):
        idle.add("n")  # with n filled in, that key would be refused as having no effect
    given = {}
    for key, default in DEFAULTS.items():
        values = {value_of(config, key) for config in configs}
        settled = len(values) == 1 and key not in idle and trait(key, "shapes")
        given[key] = (
            tuple(values) if settled and key not in keys.swept else keys.given.get(key, (default,))
        )
    return Keys(given)
