"""Refusing keys that do not go with what a setting's plug-ins say of themselves."""

import difflib
import inspect
from collections.abc import Callable

from clients.protocol.algorithm import Algorithm
from clients.protocol.errors import InputError, listing, suggest
from clients.protocol.fault import Fault
from clients.protocol.plugins import build, declared, overrides, own_fields
from clients.protocol.run import Plugin
from fedgen_flwr.config.catalogue import plugin
from fedgen_flwr.config.requirements import Refusals
from fedgen_flwr.config.setting import Setting

_FAULTS_ACTS = ("chance_of_absence", "prepare", "tamper")


def check_traits(setting: Setting) -> None:
    """Refuse a setting at the first row of the table that applies to it."""
    config = setting.config
    _require_a_hook(setting.plugin, setting.algorithm, Algorithm)
    for key, kind in (("personalise", Algorithm), ("fault", Fault)):
        if config[key]:
            named = plugin(config, key, config[key])
            _require_a_hook(named, build(named, kind), kind)
    for applies, message in _refusals(setting):
        if applies:
            raise InputError(message)


def _refusals(setting: Setting) -> Refusals:
    c, traits = setting.config, setting.algorithm
    keeps_privacy = declared(traits, "keeps_privacy", ("prepare", "finish", "personalise", "stays"))
    sees_each = traits.needs_models or traits.needs_sent or traits.in_turn
    selects = f"strategy={c.strategy} selects each round's clients"
    fault = build(plugin(c, "fault", c.fault), Fault)
    return [
        (
            c.has_fault and not c.faulty_count,
            f"faulty={c.faulty:g} of K={c.K} clients is less than one client. Raise one of them.",
        ),
        (
            c.has_fault and c.secure_sums and overrides(fault, Fault, "chance_of_absence"),
            f"Under fault={c.fault} clients miss rounds, and secure sums need every site in every "
            "total. Leave one of the two out.",
        ),
        (
            c.has_fault and not overrides(fault, Fault, *_FAULTS_ACTS),
            f"fault={c.fault} would do nothing. Override one of {listing(_FAULTS_ACTS)}.",
        ),
        (
            c.held_out == "checkpoint" and not (setting.uses_shards_once and c.R > 1),
            "held-out=checkpoint needs two or more rounds on disjoint shards that are used once. "
            "Leave out schedule, passes and solver, or set held-out=plan.",
        ),
        (
            setting.selects and c.is_private,
            f"{selects}, and epsilon must know ahead how often each trains. Leave one of the two "
            "out.",
        ),
        (
            setting.selects and c.secure_sums,
            f"{selects}, and secure sums need every site in every total. Leave one of the two out.",
        ),
        (
            setting.selects and c.schedule != "epochs",
            f"{selects}, so no shards can be cut ahead. Set schedule=epochs.",
        ),
        (
            c.held_out == "checkpoint" and setting.beyond_theory,
            f"held-out=checkpoint certifies on training rows, and {setting.beyond_theory}. Set "
            "held-out=plan.",
        ),
        (
            not traits.sends_model
            and (
                traits.trains
                or traits.in_turn
                or traits.needs_models
                or overrides(traits, Algorithm, "stays")
            ),
            f"strategy={c.strategy} has sends_model = False, so it needs trains = False, and "
            "none of in_turn, needs_models and stays. Change one of them.",
        ),
        (
            not traits.sends_model and (c.update_noise > 0 or c.clip > 0),
            f"strategy={c.strategy} sends no model for clip or update-noise to act on. Leave them "
            "out.",
        ),
        (
            c.is_private and not (keeps_privacy and traits.trains),
            f"epsilon does not go with strategy={c.strategy}, which may read rows outside the "
            "noisy steps. Choose another strategy. If yours does not, set keeps_privacy = True on "
            "its class.",
        ),
        (
            c.secure_sums and (sees_each or overrides(traits, Algorithm, "stays")),
            f"strategy={c.strategy} needs each client's own model or arrays, and secure sums give "
            "only totals. Choose another strategy.",
        ),
    ]


def _require_a_hook(named: Plugin, made: object, base: type) -> None:
    """Refuse a plug-in with a misspelt hook or trait, or whose methods would never be called."""
    hooks, methods = _public(base, inspect.isroutine), _public(type(made), inspect.isroutine)
    traits, flags = (_public(own, lambda value: type(value) is bool) for own in (base, type(made)))
    unused = [hook for hook in hooks if not overrides(made, base, hook)]
    others = [name for name in methods if name not in hooks]
    strange = [name for name in flags if name not in (*traits, *own_fields(made))]
    for names, meant in ((others, unused), (strange, traits)):
        for name in names:
            if close := difflib.get_close_matches(name, meant, cutoff=0.9):
                raise InputError(
                    f"{named.key}={named.reference!r} defines {name}, which FedGen never uses. Did "
                    f"you mean {close[0]!r}? If it is a helper, begin its name with an underscore."
                )
    if others and unused == hooks:
        raise InputError(
            f"{named.key}={named.reference!r} defines {listing(others)}, which FedGen never calls, "
            f"and overrides no hook.{suggest(others[0], hooks)} The hooks are {listing(hooks)}."
        )


def _public(kind: type, test: Callable[[object], bool]) -> list[str]:
    return [name for name, _ in inspect.getmembers(kind, test) if not name.startswith("_")]
