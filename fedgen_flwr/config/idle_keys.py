"""Refusing a key that nothing would act on, since the user expects that something does."""

from collections.abc import Callable, Mapping, Sequence

from clients.learners.base import SGD_KEYS
from clients.protocol.data import NAMED_DATASETS, SYNTHETIC
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.messages import ModelInfo
from clients.protocol.run import is_split
from fedgen_flwr.config.catalogue import KEYS, UNCHANGED
from fedgen_flwr.config.held_out import n_is_a_budget
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.sweeps import spell

SGD_ONLY = tuple(name for name, key in KEYS.items() if key.is_for_sgd)

_OF_THE_MODEL = frozenset(name for name in KEYS if KEYS[name].group == KEYS["model"].group)
_LEARNER_KEYS = _OF_THE_MODEL - {"model", "hidden", "init", "independent-init"} | {"contraction"}
"""The keys that a learner must list in `honours`."""
_NEEDS: list[tuple[tuple[str, ...], str, Callable[[Config], bool]]] = [
    (
        ("dimension", "spread", "drift", "label-noise", "tail"),
        f"dataset={SYNTHETIC}",
        lambda c: c.dataset == SYNTHETIC,
    ),
    (("input-noise",), "noisy-clients above 0", lambda c: c.noisy_clients > 0),
    (
        ("held-out",),
        "n=0",
        lambda c: (
            c.n == 0
            or n_is_a_budget(c)
            or (c["n"] == "auto" and is_split(c.partition))
            or (c["n"] == "auto" and c.dataset not in NAMED_DATASETS and c.partition != "dirichlet")
        ),
    ),
    (
        ("alpha",),
        "partition=dirichlet, dirichlet-split or unequal",
        lambda c: c.partition in ("dirichlet", "dirichlet-split", "unequal"),
    ),
    (("classes-per-client",), "partition=classes", lambda c: c.partition == "classes"),
    (("hidden",), "model=mlp", lambda c: "hidden" in c.family.input_keys),
    (("kernel",), "features above 0", lambda c: c.features > 0),
    (("momentum",), "optimizer=sgd", lambda c: c.optimizer in ("auto", "sgd")),
    (("row-clip",), "epsilon", lambda c: c.is_private),
    (("steps",), "schedule=steps", lambda c: c.schedule == "steps"),
    (("epochs",), "schedule=shards or epochs", lambda c: c.schedule != "steps"),
    (("passes",), "schedule=shards", lambda c: c.schedule == "shards"),
]


def _lacking(configs: Sequence[Config]) -> dict[str, str]:
    """Return the keys of the data and of the schedule that are idle, and why."""
    return {
        key: needed
        for keys, needed, applies in _NEEDS
        if not any(map(applies, configs))
        for key in keys
    }


def refuse_idle_keys(configs: Sequence[Config]) -> None:
    """Refuse what can be told before any node is asked."""
    for key, needed in _lacking(configs).items():
        if given := [config[key] for config in configs if config[key] != UNCHANGED[key]]:
            raise InputError(
                f"{key}={spell(given[0])} would have no effect: it needs {needed}. "
                "Set that, or leave the key out."
            )


def check_learner_keys(
    configs: Sequence[Config], chosen: Sequence[frozenset[str]], infos: Mapping[str, ModelInfo]
) -> list[Note]:
    """Refuse a `chosen` key that no model honours, and warn where a user's model does not say."""
    honoured: set[str] = set()
    doubtful: dict[str, set[str]] = {}
    for config, keys in zip(configs, chosen, strict=True):
        info = infos[config.model]
        honoured |= set(info.honours or ())
        # A user's module declares nothing either, and its factory may read any key.
        if info.honours is None or (info.layout.tensors and ":" in config.model):
            unsure = (keys & _LEARNER_KEYS) - set(info.honours or ())
            doubtful.setdefault(config.model, set()).update(unsure)
    for config, keys in zip(configs, chosen, strict=True):
        for key in sorted((keys & _LEARNER_KEYS).difference(honoured, *doubtful.values())):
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


def idle_keys(configs: Sequence[Config], infos: Mapping[str, ModelInfo]) -> frozenset[str]:
    """Return the keys that nothing is known to act on."""
    idle = _LEARNER_KEYS.difference(*(info.honours or SGD_KEYS for info in infos.values()))
    exact = any(config.solver == "exact" for config in configs)
    return idle.union(_lacking(configs), SGD_ONLY if exact else ()) - {"passes"}
