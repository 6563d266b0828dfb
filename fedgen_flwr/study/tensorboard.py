"""Optional logging of the risks for TensorBoard."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clients.protocol.errors import InputError
from fedgen_flwr.certificates.entry import Entry
from strategies.stack import Stack


class TensorBoardLog:
    """Writes to `tensorboard/` in the results folder, with a tag for each figure and run."""

    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise InputError("tensorboard=true needs TensorBoard. Run: pip install tensorboard")
        self._writer: Any = None

    def add_round(self, folder: Path, entries: Sequence[Entry], stack: Stack) -> None:
        """Log the figures that the latest exchange brought."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = self._writer or EventFileWriter(str(folder / "tensorboard"))
        event = Event(wall_time=time.time(), step=stack.progress.exchanges - 1)
        for entry, run in zip(entries, stack.progress.runs, strict=True):
            if not entry.extra and run.history and run.history[-1]["round"] == event.step:
                label = ",".join(f"{key}={value}" for key, value in entry.setting.labels.items())
                for name, value in run.history[-1].items():
                    if name != "round" and not name.endswith("_se"):
                        event.summary.value.add(
                            tag=f"{name}/{label},run={entry.number}", simple_value=value
                        )
        if event.summary.value:
            self._writer.add_event(event)

    def close(self) -> None:
        """Flush the log."""
        if self._writer:
            self._writer.close()
