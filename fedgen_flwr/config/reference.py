"""What each key means, for `fedgen keys` and the reference page."""

from clients.learners.registry import FAMILIES
from fedgen_flwr.config import defaults
from fedgen_flwr.config.catalogue import DOCUMENTED
from fedgen_flwr.config.sweeps import spell


def meaning(name: str) -> str:
    """Return what a key does, and what the table of defaults makes of it."""
    key = DOCUMENTED[name]
    if name not in defaults.TABLE:
        return key.meaning
    words = defaults.TABLE[name].words.format(_by_family(name))
    return f"{key.meaning} `{key.default}` is {words}."


def _by_family(name: str) -> str:
    models: dict[object, list[str]] = {}
    for model, family in FAMILIES.items():
        if name in family.defaults:
            models.setdefault(family.defaults[name], []).append(f"`{model}`")
    listed = "".join(f"{spell(value)} for {', '.join(names)}; " for value, names in models.items())
    last = "the model's own start" if name == "init" else spell(defaults.FALLBACKS.get(name))
    return f"{listed}otherwise {last}" if listed else last
