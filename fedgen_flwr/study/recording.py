"""A results folder while it is being written, by a study or by a measured app."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from clients.protocol.errors import Note
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results import summary as summaries
from fedgen_flwr.results.folder import Folder


class Recording(ABC):
    """Holds a folder's lock and its summary, and stores how the work ends."""

    folder: Folder

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._summary = watcher, summaries.new()

    def tell(self, note: Note) -> None:
        """Show a note that the summary does not have yet, and keep it unless it is passing."""
        if str(note) in self._summary["notes"]:
            return
        self._watcher.note(note)
        if note.level != "progress":
            self._summary["notes"].append(str(note))
        if note.level == "warning":
            self._summary["warnings"].append(str(note))

    @contextmanager
    def _writing(self, folder: Folder) -> Iterator[None]:
        """Span the work, and then call `_finish`, or `_fail` if either raises."""
        self.folder, began = folder, time.monotonic()
        with folder.locked():
            try:
                try:
                    yield
                finally:
                    self._summary["seconds"] += time.monotonic() - began
                self._finish()
            except BaseException as error:
                is_stopped = isinstance(error, KeyboardInterrupt | SystemExit)
                self._summary["status"] = "interrupted" if is_stopped else "failed"
                self._summary["error"] = "" if is_stopped else str(error) or type(error).__name__
                with suppress(OSError):  # the disk may be what failed
                    self._fail()
                raise
        self._watcher.finished(folder.path, self._summary)

    @abstractmethod
    def _finish(self) -> None:
        """Store the results of work that is complete."""

    @abstractmethod
    def _fail(self) -> None:
        """Store what there is. The summary already says what went wrong."""
