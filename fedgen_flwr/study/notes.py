"""What a user is told before the training starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clients.protocol.errors import Note, warning
from fedgen_flwr.gpus import idle_gpu_warning
from fedgen_flwr.results.summary import duration
from fedgen_flwr.study.entries import Entry
from fedgen_flwr.study.evaluation import trained_rows
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.stacking import inseparable, run_bytes


def opening_notes(planner: Planner, pending: Sequence[Entry]) -> Iterator[Note]:
    """Yield what was read, what may go wrong, and how long the `pending` runs will take."""
    data, configs = planner.data, [setting.config for setting in planner.settings]
    for node in data.descriptions:
        for note in node.notes:
            yield replace(note, text=f"{node.site}: {note.text}") if node.site else note
    if any(config.partition == "natural" for config in configs):
        yield from planner.membership.notes()
    if data.descriptions[0].scaling is None:
        yield Note(
            "A tenth of each client's rows (10 to 1,000) is set aside to scale the columns, and "
            "counts in no risk."
        )
    infos = [conditions.model for conditions in planner.conditions]
    if data.simulated and configs[0].device == "auto" and all(i.device == "cpu" for i in infos):
        yield from idle_gpu_warning(configs)
    yield from (note for info in infos for note in info.notes)

    largest = max((sum(map(run_bytes, runs)) for runs in inseparable(pending)), default=0) / 1e9
    if largest > max(configs[0].memory, 1):
        what = "the candidates of one pick" if planner.tuned else "one run alone"
        yield warning(
            f"{what} may take {largest:.2g} GB with the clients' models and states, more than the "
            "key memory allows. If the machine runs out, lower K."
        )
    if seconds := training_seconds(pending):
        text = f"Training will take about {duration(seconds)} on one node"
        yield Note(f"{text}, and evaluation up to a quarter more.", "progress")


def training_seconds(entries: Sequence[Entry]) -> float:
    """Estimate one node's time for those runs whose model was timed."""
    return sum(
        trained_rows(entry.setting.config, entry.plan.rows) / speed
        for entry in entries
        if (speed := entry.conditions.model.rows_per_second)
    )
