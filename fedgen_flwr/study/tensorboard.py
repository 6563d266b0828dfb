"""Optional logging of the risks for TensorBoard."""

import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clients.protocol.errors import InputError
from fedgen_flwr.certificates.entry import Entry


class TensorBoardLog:
    """Writes to `tensorboard/` in the results folder, with a tag for each figure and run."""

    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise InputError("tensorboard=true needs TensorBoard. Run: pip install tensorboard")
        self._writer: Any = None

    def add(self, folder: Path, entry: Entry, figures: dict[str, float]) -> None:
        """Log a run's figures of one round."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = self._writer or EventFileWriter(str(folder / "tensorboard"))
        event = Event(wall_time=time.time(), step=figures["round"])
        label = ",".join(f"{key}={value}" for key, value in entry.setting.labels.items())
        for name, value in figures.items():
            if name != "round" and not name.endswith("_se"):
                event.summary.value.add(
                    tag=f"{name}/{label},run={entry.number}", simple_value=value
                )
        self._writer.add_event(event)

    def close(self) -> None:
        """Flush the log."""
        if self._writer:
            self._writer.close()
