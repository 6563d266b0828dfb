"""Refusing a key that nothing would act on, since the user expects that something does."""

from collections import defaultdict
from collections.abc import Sequence

from clients.learners.base import SGD_KEYS
from clients.protocol.data import SYNTHETIC
from clients.protocol.errors import InputError, Note, listing, warning
from fedgen_flwr.config.catalogue import KEYS, UNCHANGED
from fedgen_flwr.config.keys import NO_FAULT, Config
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.sweeps import spell

SGD_ONLY = tuple(name for name, key in KEYS.items() if key.is_for_sgd)

_OF_THE_MODEL = frozenset(name for name in KEYS if KEYS[name].group == KEYS["model"].group)
_LEARNER_KEYS = _OF_THE_MODEL - {"model", "hidden", "init", "independent-init"} | {"contraction"}
"""The keys that a learner must list in `honours`."""


def _needs(c: Config) -> dict[str, tuple[bool, str]]:
    """Return for the keys of the data and of the schedule whether they act, and what that takes."""
    n_becomes_0 = c.is_split or (c.has_own_data and c.partition != "dirichlet")
    holds_out_with_n = c.n_is_a_budget or c.holds_out_a_count
    synthetic = ("dimension", "spread", "drift", "label-noise", "tail")
    return dict.fromkeys(synthetic, (c.dataset == SYNTHETIC, f"dataset={SYNTHETIC}")) | {
        "input-noise": (c.noisy_clients > 0, "noisy-clients above 0"),
        "faulty": (c.fault != NO_FAULT, "a fault, such as fault=dropout"),
        "held-out": (
            holds_out_with_n or c.n == 0 or (c["n"] == "auto" and n_becomes_0),
            "n=0, or a whole number of rows",
        ),
        "alpha": (
            c.partition in ("dirichlet", "dirichlet-split", "unequal"),
            "partition=dirichlet, dirichlet-split or unequal",
        ),
        "classes-per-client": (c.partition == "classes", "partition=classes"),
        "hidden": ("hidden" in c.family.input_keys, "model=mlp"),
        "kernel": (c.features > 0, "features above 0"),
        "momentum": (c.optimizer in ("auto", "sgd"), "optimizer=sgd"),
        "row-clip": (c.is_private, "epsilon"),
        "steps": (c.schedule == "steps", "schedule=steps"),
        "epochs": (c.schedule != "steps", "schedule=shards or epochs"),
        "passes": (c.schedule == "shards", "schedule=shards"),
    }


def _lacking(configs: Sequence[Config]) -> dict[str, str]:
    """Return the keys that act in none of the settings, and what each needs."""
    tables = list(map(_needs, configs))
    acting = {key for table in tables for key, (acts, _) in table.items() if acts}
    return {key: needed for key, (_, needed) in tables[0].items() if key not in acting}


def refuse_idle_keys(configs: Sequence[Config]) -> None:
    """Refuse what can be told before any node is asked."""
    for key, needed in _lacking(configs).items():
        if given := [config[key] for config in configs if config[key] != UNCHANGED[key]]:
            raise InputError(
                f"{key}={spell(given[0])} would have no effect: it needs {needed}. "
                "Set that, or leave the key out."
            )


def check_learner_keys(settings: Sequence[Setting]) -> list[Note]:
    """Refuse a `chosen` key that no model honours, and warn where a user's model does not say."""
    doubtful: dict[str, set[str]] = defaultdict(set)
    for setting in settings:
        config, info = setting.config, setting.model
        # A user's module declares nothing either, and its factory may read any key.
        if info.honours is None or (info.layout.tensors and ":" in config.model):
            doubtful[config.model] |= (setting.chosen & _LEARNER_KEYS).difference(
                info.honours or ()
            )
    unused = _LEARNER_KEYS.difference(
        *doubtful.values(), *(s.model.honours or () for s in settings)
    )
    for setting in settings:
        config = setting.config
        for key in sorted(setting.chosen & unused):
            raise InputError(
                f"{key}={spell(config[key])} would have no effect: model={config.model} does not "
                f"use it. Leave the key out, or choose a model that does. {KEYS[key].meaning}"
            )
    return [
        warning(
            f"model={model} may be ignoring {listing(sorted(keys))}. A Learner lists the keys that "
            "it uses in `honours`, and a module gets them only through its factory's `training`."
        )
        for model, keys in doubtful.items()
        if keys
    ]


def idle_keys(settings: Sequence[Setting]) -> frozenset[str]:
    """Return the keys that nothing is known to act on."""
    configs = [setting.config for setting in settings]
    idle = _LEARNER_KEYS.difference(*(s.model.honours or SGD_KEYS for s in settings))
    exact = any(config.solver == "exact" for config in configs)
    return idle.union(_lacking(configs), SGD_ONLY if exact else ()) - {"passes"}
