"""Refusing keys that do not go with what a setting's plug-ins say of themselves."""

import difflib
import inspect

from clients.protocol.algorithm import HOOKS, Algorithm
from clients.protocol.errors import InputError, listing, suggest
from clients.protocol.fault import Fault
from clients.protocol.plugins import build, declared, overrides
from clients.protocol.run import Plugin
from fedgen_flwr.config.catalogue import plugin
from fedgen_flwr.config.requirements import Refusals
from fedgen_flwr.config.setting import Setting

_FAULTS_ACTS = ("chance_of_absence", "prepare", "tamper")


def check_traits(setting: Setting) -> None:
    """Refuse a setting at the first row of the table that applies to it."""
    _require_a_hook(setting.plugin, setting.algorithm)
    if name := setting.config.personalise:
        named = plugin(setting.config, "personalise", name)
        _require_a_hook(named, build(named, Algorithm))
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


def _require_a_hook(named: Plugin, algorithm: Algorithm) -> None:
    """Refuse an algorithm whose methods would never be called, so that it would be FedAvg."""
    methods = inspect.getmembers(type(algorithm), inspect.isroutine)
    others = [name for name, _ in methods if not name.startswith("_") and name not in HOOKS]
    unused = [hook for hook in HOOKS if not overrides(algorithm, Algorithm, hook)]
    for name in others:
        if close := difflib.get_close_matches(name, unused, cutoff=0.9):
            raise InputError(
                f"{named.key}={named.reference!r} defines {name}, which FedGen never calls. Did "
                f"you mean {close[0]!r}? If it is a helper, begin its name with an underscore."
            )
    if others and len(unused) == len(HOOKS):
        raise InputError(
            f"{named.key}={named.reference!r} defines {listing(others)}, which FedGen never calls, "
            f"and overrides no hook.{suggest(others[0], HOOKS)} The hooks are {listing(HOOKS)}."
        )
