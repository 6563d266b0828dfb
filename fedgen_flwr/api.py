"""Studies from Python."""

import logging
import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from clients.data.read import sources
from clients.protocol.errors import InputError
from fedgen_flwr.config.catalogue import BUILT_IN
from fedgen_flwr.config.objects import reference_to
from fedgen_flwr.config.recipes import Recipe, read_recipe
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.flower.engines.launch import launch
from fedgen_flwr.report.console import make_console
from fedgen_flwr.report.terminal import TerminalWatcher
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results import migrate
from fedgen_flwr.results.folder import find_folder
from fedgen_flwr.study import in_memory
from fedgen_flwr.study.results import Results


def run(
    recipe: str | Path | None = None,
    /,
    *,
    engine: str = "local",
    nodes: int | None = None,
    progress: bool = True,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    **keys: Any,
) -> Results:
    """Run a study, and return its results.

    Args:
        recipe: A TOML file or a built-in recipe, whose keys `keys` override.
        engine: 'local', 'ray', or the name of a Flower connection.
        nodes: Simulated nodes; by default one for each core or GPU.
        progress: Whether to show notes and a progress bar on standard error.
        on_round: Is called in this process with each run's row of rounds.csv, once it is known.
        keys: Configuration keys, with underscores. A list sweeps a key. `dataset` may also be a
            DataFrame, a tuple (x, y) or (x, y, clients), a `FederatedDataset`, a PyTorch or Hugging
            Face `Dataset`, or a list with one for each client. `partition` may be a flwr-datasets
            `Partitioner`. A key that names a plug-in takes a factory, a `partial` or an instance.

    Raises:
        InputError: The configuration or the data cannot work. Nothing was trained.
        RunError: The study could not go on. `resume` continues it.
    """
    if not (on_round is None or callable(on_round)):
        raise InputError(f"on_round={on_round!r} cannot be called. Give a function of one dict.")
    base = Recipe("", Keys({})) if recipe is None else read_recipe(recipe, migrate.recipe)
    keys = _as_text(keys, base.keys)
    watcher = TerminalWatcher(make_console(stderr=True)) if progress else Watcher()
    watcher.on_round = on_round
    try:
        label = Path(recipe).stem if recipe and Path(recipe).stem != "config" else ""
        results = launch(replace(base, keys=base.keys.updated(keys)), engine, nodes, watcher, label)
    except KeyboardInterrupt as interruption:
        interruption.add_note(_what_is_left(watcher.folder, engine))
        raise
    finally:
        watcher.close()
    for warning in results.headline()["warnings"]:
        logging.getLogger("fedgen.results").warning(warning)
    return results


def _what_is_left(folder: Path | None, engine: str) -> str:
    is_remote = engine not in ("local", "ray")
    if folder and (is_remote or folder.is_dir()):
        option = f" --engine {shlex.quote(engine)}" if is_remote else ""
        command = f"fedgen resume {shlex.quote(str(folder))}{option}"
        return f"`{command}` goes on from the last checkpoint."
    return "Nothing was trained yet, so there is nothing to go on from. Give the command again."


def _as_text(keys: dict[str, Any], base: Keys) -> dict[str, Any]:
    """Replace Python objects by the names or files that every engine, and a resume, can read."""
    folder = output_directory(str(keys.get("output_dir", base.first.output_dir))) / ".data"
    if not isinstance(keys.get("dataset", ""), str | os.PathLike):
        label = keys.get("label_column", base.first.label_column)
        stored = in_memory.store(keys.pop("dataset"), folder, label)
        keys = {key.replace("-", "_"): value for key, value in stored.items()} | keys
    for key in BUILT_IN.keys() & keys.keys():
        several = keys[key] if isinstance(keys[key], list | tuple) else [keys[key]]
        named = [reference_to(key, value) for value in several]
        keys[key] = named[0] if len(named) == 1 else named
    if hasattr(keys.get("partition"), "load_partition"):
        partitioner = keys.pop("partition")
        configs = base.updated(keys).settings()
        spec = data_spec(configs)
        split = in_memory.store_partition(partitioner, sources.load(spec), spec, folder)
        if isinstance(unseen := configs[0].unseen, float):
            keys["unseen"] = unseen = max(1, round(unseen * split["K"]))
        split["K"] -= 0 if unseen == "each" else unseen
        keys = split | keys
    return keys


def resume(
    results: str | Path | Results = "",
    /,
    *,
    engine: str = "local",
    nodes: int | None = None,
    progress: bool = True,
    **keys: Any,
) -> Results:
    """Continue a study, by default the latest; `trials=N` and longer sweeps add to it.

    It takes the arguments of `run`, and needs again any plug-in that was a Python object.
    """
    if isinstance(results, Results):
        results = results.path
    if engine in ("local", "ray") or not results:
        results = find_folder(results, str(keys.get("output_dir", ""))).path
    return run(engine=engine, nodes=nodes, progress=progress, resume=results, **keys)
