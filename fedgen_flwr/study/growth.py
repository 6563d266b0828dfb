"""A study that was extended by more values, in stages. Its stored runs keep their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from clients.protocol.errors import InputError
from fedgen_flwr.config.catalogue import WITH_OWN_KEYS, keys_of, shapes
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.sweeps import spell


def in_order_of_numbers(
    stages: Sequence[Sequence[Setting]],
) -> Iterator[tuple[int, int]]:
    """Yield each trial with the index of each of the last stage's settings, stage after stage."""
    settings, done = stages[-1], set[tuple[int, int]]()
    if len(stages) == 1:
        yield from product(range(settings[0].config.trials), range(len(settings)))
        return
    index = {_identity(setting): at for at, setting in enumerate(settings)}
    for stage in stages:
        if lost := next((old for old in stage if _identity(old) not in index), None):
            raise _refusal(lost, settings)
        places = [index[_identity(setting)] for setting in stage]
        for trial in range(stage[0].config.trials):
            yield from ((trial, at) for at in places if (trial, at) not in done)
            done.update((trial, at) for at in places)


def with_stages(stages: Sequence[Sequence[Setting]]) -> list[Setting]:
    """Return the last stage's settings, each with the first stage that had it."""
    earlier = [set(map(_identity, stage)) for stage in stages[:-1]]
    return [
        replace(setting, stage=sum(_identity(setting) not in known for known in earlier))
        for setting in stages[-1]
    ]


def _identity(setting: Setting) -> frozenset[tuple[str, object]]:
    """Return all that decides a setting's runs."""
    own = (keys_of(owner, setting.config[owner]) for owner in WITH_OWN_KEYS)
    values = {name: key.default for keys in own for name, key in keys.items()}
    values |= setting.config.model_dump(by_alias=True)
    shaping = {key: value for key, value in values.items() if shapes(key) and key != "trials"}
    pairs = shaping | {"the client left out": setting.left_out, "the smallest size": setting.floor}
    return frozenset(pairs.items())


def _refusal(old: Setting, settings: Sequence[Setting]) -> InputError:
    before = _identity(old)
    identities = [_identity(setting) for setting in settings]
    identities.sort(key=lambda now: len(before ^ now))
    nearest = dict(identities[0])
    changes = [
        f"{key} from {spell(value)} to {spell(nearest.get(key))}"
        for key, value in sorted(before, key=str)
        if nearest.get(key) != value
    ]
    return InputError(
        f"This extension would change the stored runs' {' and '.join(changes) or 'keys'}, so they "
        "would not be part of it. Add other values, or start a new study with all of them."
    )
