"""Running a recipe on the engine that the user chose."""

import os
from pathlib import Path

from clients.app import build_app, configured_node
from clients.hardware import gpu_count
from clients.learners.registry import forget_learners
from clients.protocol.data import NAMED_DATASETS
from clients.protocol.errors import InputError, Note
from fedgen_flwr.config.objects import without_a_file
from fedgen_flwr.config.recipes import Recipe
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines import cores, nodes_in_memory
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.engines.workers import can_fork
from fedgen_flwr.flower.server import study_app
from fedgen_flwr.model.saved import MODEL_FILE
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results.folder import find_folder
from fedgen_flwr.study.recorder import RecordedStudy
from fedgen_flwr.study.results import Results

_MOST_NODES = 1024


def launch(
    recipe: Recipe, engine: str, nodes: int | None, watcher: Watcher, label: str = ""
) -> Results:
    """Run a study to its end, after training its first model if the recipe asks for that."""
    forget_learners()
    simulated = engine in ("local", "ray")
    if nodes is not None and not (simulated and 1 <= nodes <= _MOST_NODES):
        raise InputError(
            f"--nodes {nodes}: give 1 to {_MOST_NODES}, and only for the local and ray engines."
        )
    keys = _with_absolute_paths(recipe.keys) if simulated else recipe.keys
    if simulated or not keys.first.resume:
        RecordedStudy(keys, watcher)  # refuses what it can before anything starts
    if recipe.first_model and "init" not in keys.given:
        single = {key: values[0] for key, values in keys.given.items() if key != "name"}
        first = Keys.parse({**single, "trials": 1, "report": False, **recipe.first_model.given})
        watcher.note(Note("Training the first model."))
        start = _run(first, engine, nodes, watcher, f"{label or 'study'}-first-model")
        keys = keys.updated({"init": start.path / MODEL_FILE})
    return _run(keys, engine, nodes, watcher, label)


def _run(keys: Keys, engine: str, nodes: int | None, watcher: Watcher, label: str) -> Results:
    whole = keys
    if keys.first.resume and engine in ("local", "ray"):
        folder = find_folder(keys.first.resume, keys.first.output_dir)
        whole = folder.read_config().updated(keys.given)
    objects = without_a_file(whole)
    if objects and engine != "local" and (engine != "ray" or "RAY_ADDRESS" in os.environ):
        raise InputError(
            f"{objects[0]} exists only in this Python process, and FedGen sends no pickle to "
            "another machine. Move it into a module, and name it as module:factory."
        )
    if engine == "local":
        if whole.first.sites:
            raise InputError(
                f"sites={whole.first.sites!r} are real machines. Name their SuperLink with "
                "--engine."
            )
        _local_grid(whole, nodes).serve(study_app(keys, watcher, label))
    elif engine == "ray":
        from fedgen_flwr.flower.engines.ray import federation_config, run_on_ray

        run_on_ray(keys, watcher, label, federation_config(whole, nodes), objects)
    else:
        from fedgen_flwr.flower.engines.submit import Submission, flower_environment

        submission = Submission(engine, watcher, flower_environment())
        try:
            submission.run(keys, label)
        except KeyboardInterrupt:
            submission.stop()
            raise
    return Results(*watcher.outcome)


def _local_grid(keys: Keys, nodes: int | None) -> LocalGrid:
    """Give each core a node: a thread for our compiled learners, and a fork for networks."""
    app, configs = build_app(configured_node), keys.settings()
    if all(config.family.is_light for config in configs):
        # The user's code may draw from a global generator, so its nodes take turns.
        threads = not keys.references()
        return LocalGrid.simulating(app, nodes or (cores() if threads else 1), threads=threads)
    # A user's local rule may keep a log in a global, which forks would not share.
    if not nodes and can_fork() and not keys.references("local"):
        on_gpu = any(config.may_use_gpu for config in configs) and gpu_count()
        nodes = 1 if on_gpu else min(cores(), nodes_in_memory())
    return LocalGrid.simulating(app, nodes or 1, forks=True)


def _with_absolute_paths(keys: Keys) -> Keys:
    """Make the stored configuration work from any folder, and under another home."""
    config, changes = keys.first, {}
    is_word = {"dataset": config.dataset in NAMED_DATASETS, "init": not config.names_a_first_model}
    for key in ("dataset", "data-dir", "output-dir", "init", "resume", "dictionary"):
        path = Path(config[key]).expanduser()
        if config[key] and not is_word.get(key) and (path.exists() or key == "output-dir"):
            changes[key] = path.absolute()
    return keys.updated(changes)
