"""What may change when a study goes on: how it is run, more trials, and more values of a key.

A study that is extended by more values grows in stages. Its stored runs keep their numbers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from clients.protocol.errors import InputError, listing
from clients.protocol.plugins import OBJECT
from fedgen_flwr.config.catalogue import DEFAULTS, KEYS, WITH_OWN_KEYS, keys_of, shapes
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.sweeps import Keys, spell
from fedgen_flwr.results.folder import Folder

Identity: TypeAlias = frozenset[tuple[str, object]]


def keys_to_resume(folder: Folder, changes: Keys) -> tuple[Keys, list[Keys]]:
    """Return the keys to go on with, and what was asked at each stage of the study up to now.

    A study grows from the keys as they were asked, with `auto` still in them, so that it becomes
    the study that asking for everything at once would have given.
    """
    stored = folder.read_config()
    added = {key: values for key, values in changes.given.items() if _adds(key, values, stored)}
    folder.require_unedited_config(stored)
    kept = stored.updated({k: v for k, v in changes.given.items() if k not in added})
    stages = folder.read_stages() or [stored]
    if added:
        stages.append(stages[-1].updated(added))
    stages[-1] = stages[-1].updated({"trials": max(kept.first.trials, stages[-1].first.trials)})
    if len(stages) == 1:
        return kept, stages
    return _as_asked(stages[-1], kept), stages


def keys_to_run_anew(folder: Folder, changes: Keys) -> Keys:
    """Return the keys of a new study, beside this one, that asks for the same with `changes`."""
    stored = folder.read_config()
    last_stage = (folder.read_stages() or [stored])[-1]
    keys = _as_asked(last_stage, stored).updated(changes.given).updated({"resume": ""})
    return keys.updated({"output-dir": changes.first.output_dir or folder.path.parent})


def _as_asked(stage: Keys, stored: Keys) -> Keys:
    """Return a stage's keys, with the stored values of those that change no result."""
    return stage.updated({key: values for key, values in stored.given.items() if not shapes(key)})


def _adds(key: str, values: tuple[object, ...], stored: Keys) -> bool:
    """Whether a change asks for further settings. One that would lose a stored run is refused."""
    before = stored.given.get(key, (DEFAULTS[key],) if key in KEYS else ())
    if key == "trials" and int(str(values[0])) < stored.first.trials:
        raise InputError(
            f"trials={values[0]} is fewer than this study's {before[0]}. Trials can only be added."
        )
    if key == "trials" or not shapes(key) or values == before:
        return False
    asked, had = (",".join(map(spell, some)) for some in (values, before))
    if OBJECT in asked and OBJECT in had and not set(before) <= set(values):
        raise InputError(
            f"{key}={asked} is not this study's {had}. Give objects with the same code and "
            "values, and a module with the weights that it had then, as from the same seed."
        )
    if key in KEYS and not KEYS[key].sweeps:
        raise InputError(
            f"{key}={asked} differs from this study's {had or 'empty value'}, and a study has only "
            "one. Start a new study for it."
        )
    if key in KEYS and not set(before) <= set(values):
        both = ",".join(map(spell, dict.fromkeys(before + values)))
        raise InputError(
            f"{key}={asked} differs from this study's {had}. To add to the study, name the stored "
            f"values too: {key}={both}."
        )
    return True


def require_same_data(before: dict[str, str] | None, now: dict[str, str]) -> None:
    """Refuse to go on with other data, other sites or another first model."""
    if before and (changed := [name for name in before | now if before.get(name) != now.get(name)]):
        raise InputError(
            f"Since this study began, these have changed: {listing(changed)}. Put back what it "
            "began with, at a real site its records too, or start a new study."
        )


def in_stages(stages: Sequence[Sequence[Setting]]) -> tuple[list[Setting], list[tuple[int, int]]]:
    """Return the last stage's settings, each with the first stage that had it, and the runs.

    A run is a trial and the index of a setting. The runs are in the order of their numbers.
    """
    by_stage = [list(map(_identity, stage)) for stage in stages]
    index = {identity: at for at, identity in enumerate(by_stage[-1])}
    joined_in: dict[int, int] = {}
    runs: list[tuple[int, int]] = []
    for number, identities in enumerate(by_stage):
        if lost := [identity for identity in identities if identity not in index]:
            raise _refusal_to_extend(lost[0], index)
        places = [index[identity] for identity in identities]
        joined_in = dict.fromkeys(places, number) | joined_in
        runs += product(range(stages[number][0].config.trials), places)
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


def _refusal_to_extend(before: Identity, identities: Iterable[Identity]) -> InputError:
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
