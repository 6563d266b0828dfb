"""Writing a study's report. Matplotlib takes longer to load than a small study takes to train.

So the command forks a process that loads it on another core meanwhile. That process opens the
results folder and calls `Results.report`, as this one does where there is no such process.
"""

import multiprocessing
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from clients.protocol.errors import RunError

if TYPE_CHECKING:
    from fedgen_flwr.study.results import Results

_reporters: list[Connection] = []


@contextmanager
def standing_by() -> Iterator[None]:
    """Keep a process ready for `reporting`, if a fork is safe and there is a core for it."""
    if sys.platform != "linux" or threading.active_count() > 1 or len(os.sched_getaffinity(0)) < 2:
        yield
        return
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, ours))
    process.start()
    theirs.close()
    _reporters.append(ours)
    try:
        yield
    finally:
        process.kill()  # SIGTERM would reach the command's handler, and could print a traceback
        process.join()
        _reporters.pop().close()


@contextmanager
def reporting(results: "Results") -> Iterator[None]:
    """Write the report during the block or after it, and raise here whatever that raises."""
    if not _reporters:
        yield
        results.report()
        return
    with suppress(ConnectionError):  # `recv` then fails too
        _reporters[-1].send((results.path, results.summary))
    yield
    try:
        error = _reporters[-1].recv()
    except (EOFError, ConnectionError):
        raise RunError(
            "The process that draws the report has ended, most often for lack of memory. The runs "
            f"are kept, and `fedgen resume {shlex.quote(str(results.path))}` draws it."
        ) from None
    if error:
        raise error


def _serve(connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or this process would wait for ever if the parent were killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    with suppress(BaseException):  # the parent is gone, or is told below
        with suppress(Exception):  # the report will meet the same error
            from fedgen_flwr.report.page import warm_up

            warm_up()
        from fedgen_flwr.study.results import Results

        while True:
            path, summary = connection.recv()
            try:
                Results(path, summary).report()
            except Exception as error:
                connection.send(error)
            else:
                connection.send(None)
