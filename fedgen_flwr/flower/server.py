"""A study as a Flower ServerApp, for all engines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from clients.protocol.errors import InputError, RunError
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.report.console import make_console
from fedgen_flwr.report.terminal import TerminalWatcher, print_summary
from fedgen_flwr.report.watcher import EventWatcher, Watcher
from fedgen_flwr.results.summary import Summary
from fedgen_flwr.study import in_memory
from fedgen_flwr.study.recorder import RecordedStudy
from strategies.strategy import ShardStrategy


class LogWatcher(TerminalWatcher):
    """Prints to Flower's log: a round for each tenth of a run, and the closing tables."""

    seconds_between_rounds = 0

    def __init__(self) -> None:
        super().__init__(make_console())

    def finished(self, folder: Path, summary: Summary) -> None:
        self.close()
        print_summary(self._console, folder, summary)


def study_app(
    keys: Keys, watcher: Watcher, label: str = "", *, keep_refusal: bool = False
) -> ServerApp:
    """Return a ServerApp that runs one study."""
    server = ServerApp()

    @server.main()
    def run_study(grid: Grid, context: Context) -> None:
        study = RecordedStudy(keys, watcher, keep_refusal=keep_refusal, label=label)
        ShardStrategy(study).start(grid)

    return server


def submitted_app(
    raw: Mapping[str, Any], label: str, dictionary: bytes, with_rounds: bool
) -> ServerApp:
    """Return the ServerApp of a bundle that `fedgen run` submits, which reports back in events.

    `dictionary` is the content of that key's file, which need not be on the server's machine.
    """
    from fedgen_flwr.flower.connection import shorten_back_off  # the local engine need not load it

    shorten_back_off()
    server = ServerApp()

    @server.main()
    def run_submitted(grid: Grid, context: Context) -> None:
        try:
            keys = Keys.parse(raw)
            if dictionary:
                folder = output_directory(keys.first.output_dir) / ".data"
                keys = keys.updated(
                    {"dictionary": in_memory.store_file(dictionary, "toml", folder)}
                )
            study_app(keys, EventWatcher(with_rounds=with_rounds), label)(grid, context)
        except Exception as error:
            known = isinstance(error, InputError | RunError)
            EventWatcher.emit(
                "failed", isinstance(error, InputError), str(error) if known else repr(error)
            )
            raise

    return server
