"""The stack that is under way, as JSON and arrays in one safetensors file."""

from typing import Any

from clients.protocol.codec import pack, unpack
from clients.protocol.run import RowSet
from clients.protocol.scores import ClientScores, Totals
from strategies.stack import RunProgress, StackProgress


def to_bytes(numbers: tuple[int, ...], progress: StackProgress) -> bytes:
    """Serialise the progress of the runs with these numbers."""
    runs = [_fields_of(run) for run in progress.runs]
    return pack(vars(progress) | {"runs": runs, "numbers": numbers})


def from_bytes(content: bytes) -> tuple[tuple[int, ...], StackProgress]:
    """Return the runs' numbers and their progress."""
    fields = unpack(content)
    numbers, runs = fields.pop("numbers"), [_run_from(run) for run in fields.pop("runs")]
    return numbers, StackProgress(runs=runs, **fields)


def _fields_of(run: RunProgress) -> dict[str, Any]:
    scores = {rows: vars(own) for rows, own in run.scores.items()}
    totals = {rows: vars(own) for rows, own in run.totals.items()}
    return vars(run) | {"scores": scores, "totals": totals}


def _run_from(fields: dict[str, Any]) -> RunProgress:
    scores = {RowSet(rows): ClientScores(**own) for rows, own in fields.pop("scores").items()}
    totals = {RowSet(rows): Totals(**own) for rows, own in fields.pop("totals").items()}
    return RunProgress(scores=scores, totals=totals, **fields)
