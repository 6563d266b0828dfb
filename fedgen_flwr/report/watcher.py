"""How a running study keeps its user informed."""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from clients.protocol.errors import Note
from fedgen_flwr.results.summary import Summary

EVENT_PREFIX = "FEDGEN-EVENT "
_log = logging.getLogger("fedgen")


class Watcher:
    """Is told what happens. This one passes notes to the logger 'fedgen' and ignores the rest.

    Attributes:
        on_round: If set, it is called with each new row of rounds.csv, of every run.
    """

    on_round: Callable[[dict[str, Any]], object] | None = None
    folder: Path | None = None
    outcome: tuple[Path, Summary]

    def started(self, folder: Path) -> None:
        """The results folder exists."""
        self.folder = folder

    def note(self, note: Note) -> None:
        """Something that the user should know."""
        _log.log(logging.WARNING if note.level == "warning" else logging.INFO, str(note))

    def round(self, figures: dict[str, float], risk_kind: str) -> None:
        """A round's figures, in a study of one run."""

    def progress(self, share: float) -> None:
        """How much of the work that was left at the start is done."""

    def finished(self, folder: Path, summary: Summary) -> None:
        """The study is complete."""
        self.outcome = folder, summary

    def close(self) -> None:
        """Nothing more will happen."""


class EventWatcher(Watcher):
    """Prints a line of JSON for each event, which `fedgen run` reads from Flower's log."""

    def __init__(self, *, with_rounds: bool = False) -> None:
        self._last_progress = 0.0
        self.on_round = partial(self.emit, "on_round") if with_rounds else None

    @staticmethod
    def emit(kind: str, *arguments: object) -> None:
        """Print one event."""
        print(f"\n{EVENT_PREFIX}{json.dumps([kind, *arguments])}\n", end="", flush=True)

    def started(self, folder: Path) -> None:
        self.emit("started", str(folder))

    def note(self, note: Note) -> None:
        self.emit("note", note.text, note.level)

    def round(self, figures: dict[str, float], risk_kind: str) -> None:
        self.emit("round", figures, risk_kind)

    def progress(self, share: float) -> None:
        if share >= 1 or time.monotonic() - self._last_progress > 0.5:
            self._last_progress = time.monotonic()
            self.emit("progress", share)

    def finished(self, folder: Path, summary: Summary) -> None:
        self.emit("finished", str(folder), summary)
