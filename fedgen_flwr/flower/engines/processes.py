"""Starting a server, and ending it with all that it started, whatever becomes of this process."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_START_SECONDS = 120


def free_port() -> int:
    """Return a port on loopback that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port: int, process: "subprocess.Popen[bytes]") -> bool:
    """Return whether `process` came to listen on a loopback port."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True
        time.sleep(0.05)
    return False


def end_process_tree(leader: "subprocess.Popen[bytes] | psutil.Process") -> None:
    """Kill a process that leads a session, its descendants, and the orphans in that session."""

    def members() -> set[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                in_session = os.getsid(process.pid) if os.name == "posix" else process.pid
                if in_session == leader.pid:
                    found |= {process, *process.children(recursive=True)}
        return found

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    with _uninterrupted():
        known: set[psutil.Process] = set()
        while known := set(filter(is_alive, known | members())):
            for process in known:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        if isinstance(leader, subprocess.Popen):
            leader.wait()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Keep a second Ctrl-C from cutting the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def owning(leader: "subprocess.Popen[bytes]", scratch: Path) -> Iterator[None]:
    """End a process tree afterwards.

    Should this process be killed outright, a guard that reads a pipe from it sees the pipe close,
    ends the tree and removes its scratch folder.
    """
    command = [sys.executable, "-P", __file__, str(leader.pid), str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield
        finally:
            end_process_tree(leader)
            guard.kill()


def _guard(pid: int, scratch: str) -> None:
    with suppress(psutil.NoSuchProcess):
        leader = psutil.Process(pid)
        sys.stdin.read()
        end_process_tree(leader)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), sys.argv[2])
