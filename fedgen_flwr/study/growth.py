"""A study that was extended by more values, in stages. Its stored runs keep their numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from clients.protocol.errors import InputError
from fedgen_flwr.config.catalogue import KEYS, WITH_OWN_KEYS, keys_of, shapes
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.sweeps import spell

Identity: TypeAlias = frozenset[tuple[str, object]]


def in_stages(stages: Sequence[Sequence[Setting]]) -> tuple[list[Setting], list[tuple[int, int]]]:
    """Return the last stage's settings, each with the first stage that had it, and the runs.

    A run is a trial and the index of a setting. The runs are in the order of their numbers.
    """
    index = {_identity(setting): at for at, setting in enumerate(stages[-1])}
    joined_in: dict[int, int] = {}
    runs: list[tuple[int, int]] = []
    for number, stage in enumerate(stages):
        identities = list(map(_identity, stage))
        if lost := [identity for identity in identities if identity not in index]:
            raise _refusal(lost[0], index)
        places = [index[identity] for identity in identities]
        joined_in = dict.fromkeys(places, number) | joined_in
        runs += product(range(stage[0].config.trials), places)
    settings = [replace(setting, stage=joined_in[at]) for at, setting in enumerate(stages[-1])]
    return settings, list(dict.fromkeys(runs))


def _identity(setting: Setting) -> Identity:
    """Return all that decides a setting's runs."""
    config = setting.config
    own = (keys_of(owner, config[owner]) for owner in WITH_OWN_KEYS)
    values = {name: key.default for keys in own for name, key in keys.items()}
    values |= config.model_extra or {}
    values |= {key: config[key] for key in KEYS if shapes(key) and key != "trials"}
    values |= {"the client left out": setting.left_out, "the smallest size": setting.floor}
    return frozenset(values.items())


def _refusal(before: Identity, identities: Iterable[Identity]) -> InputError:
    nearest = dict(min(identities, key=lambda now: len(before ^ now)))
    changes = [
        f"{key} from {spell(value)} to {spell(nearest.get(key))}"
        for key, value in sorted(before, key=str)
        if nearest.get(key) != value
    ]
    return InputError(
        f"This extension would change the stored runs' {' and '.join(changes) or 'keys'}, so they "
        "would not be part of it. Add other values, or start a new study with all of them."
    )
