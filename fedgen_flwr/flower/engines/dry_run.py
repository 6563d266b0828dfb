"""Planning a study on one local node, without training it or writing anything."""

from typing import Any

from clients.app import build_app, configured_node
from clients.learners.registry import forget_learners
from clients.protocol.algorithm import BYTES_PER_VALUE, Algorithm
from clients.protocol.errors import InputError
from clients.protocol.fixed_point import ROUND_WORDS
from clients.protocol.plugins import overrides
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.study.notes import opening_notes
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.recorder import RecordedStudy
from fedgen_flwr.study.stacking import cut_into_stacks, expected_seconds, run_bytes
from strategies.federation import Federation


def dry_run(keys: Keys) -> dict[str, Any]:
    """Return what the study would take, or refuse it as a real run would."""
    if keys.first.sites or keys.first.resume:
        raise InputError(
            "--dry-run plans a new study on this machine's data. Leave out sites and resume."
        )
    return _forecast(_timed_plan(keys))


def nodes_per_gpu(keys: Keys) -> int:
    """Try a study's models on this machine's first GPU, and return how many nodes fit on one."""
    planner = _timed_plan(keys.updated({"resume": ""}))
    forget_learners()
    # The last to be tried has seen the peak of all.
    fitting = min(setting.model.copies_that_fit for setting in planner.settings)
    jobs = sum(entry.plan.per_round or len(entry.plan.clients) for entry in planner.entries)
    return min(fitting, jobs)


def _timed_plan(keys: Keys) -> Planner:
    timeouts = RecordedStudy(keys, Watcher()).timeouts
    grid = LocalGrid.simulating(build_app(configured_node), 1)
    return Planner(keys, Federation(grid, timeouts, Watcher().note), timed=True)


def _forecast(planner: Planner) -> dict[str, Any]:
    """Return the settings and the costs as plain data. No candidate is taken to be given up."""
    stacks = list(cut_into_stacks(planner.entries, simulated=planner.data.simulated))
    reported = [entry for entry in planner.entries if not entry.extra]
    first_runs = {id(entry.setting): entry for entry in reversed(reported)}
    settings = []
    for setting in planner.settings:
        entry = first_runs[id(setting)]
        resolved = {key: setting.config[key] for key in ("model", "lr", "epochs", "batch_size")}
        costs = {"rounds": entry.plan.run.rounds, "megabytes": _megabytes(entry)}
        settings.append(setting.labels | resolved | costs)
    return {
        "settings": settings,
        "runs": len(reported),
        "extra_runs": len(planner.entries) - len(reported),
        "exchanges": sum(max(e.plan.run.rounds for e in stack) + 1 for stack in stacks),
        "training_seconds": expected_seconds(planner.entries),
        "stack_gigabytes": max(sum(map(run_bytes, stack)) for stack in stacks) / 1e9,
        "cache_gigabytes": planner.setup.cache_bytes / 1e9,
        "notes": [
            str(note)
            for note in opening_notes(planner, planner.entries)
            if note.level != "progress"
        ],
    }


def _megabytes(entry: Entry) -> float | None:
    """Estimate a run's traffic. What an algorithm sends beside the model is taken to be as large.

    There is no estimate for one that sends sums of its own, whose size only a round would show.
    """
    plan, layout, algorithm = entry.plan, entry.setting.model.layout, entry.setting.algorithm
    if not algorithm.trains:
        return None
    size = layout.size - layout.frozen - int(algorithm.stays(layout).sum())
    size *= 1 + overrides(algorithm, Algorithm, "broadcast")
    bytes_up = 8 * ROUND_WORDS if plan.run.is_masked else BYTES_PER_VALUE
    drawn = plan.per_round or len(plan.clients)
    return drawn * plan.run.rounds * size * (BYTES_PER_VALUE + bytes_up) / 1e6
