"""What may change when a study goes on: how it is run and how many trials it has, nothing else."""

from clients.protocol.errors import InputError, listing
from fedgen_flwr.config.catalogue import DEFAULTS, shapes
from fedgen_flwr.config.sweeps import Keys, spell
from fedgen_flwr.results.folder import Folder


def keys_to_resume(folder: Folder, changes: Keys) -> Keys:
    """Return the folder's configuration with the changes that are allowed."""
    stored = folder.read_config()
    for key, values in changes.given.items():
        before = stored.given.get(key, (DEFAULTS.get(key, ""),))
        if key == "trials" and int(values[0]) < int(before[0]):
            raise InputError(
                f"trials={values[0]} is fewer than this study's {before[0]}. Trials can only be "
                "added."
            )
        if key != "trials" and shapes(key) and values != before:
            raise InputError(
                f"{key}={','.join(map(spell, values))} differs from this study's "
                f"{','.join(map(spell, before))}. Only trials can change; for anything else start "
                f"a new study with `fedgen run {folder.path / 'config.toml'} {key}=...`."
            )
    folder.require_unedited_config(stored)
    return stored.updated(changes.given)


def require_same_data(before: dict[str, str] | None, now: dict[str, str]) -> None:
    """Refuse to go on with other data, other sites or another first model."""
    if before and (changed := [name for name in before | now if before.get(name) != now.get(name)]):
        raise InputError(
            f"Since this study began, these have changed: {listing(changed)}. Put back what it "
            "began with, or start a new study."
        )
