"""Nodes in forks of this process, for learners that would wait for Python's lock in threads.

A fork shares the data that are loaded, and knows the classes of a notebook. It is made only on
Linux, since other systems' libraries do not survive one.
"""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
from flwr.app import Message

from clients.protocol.errors import RunError
from fedgen_flwr.flower.engines import cores


def can_fork() -> bool:
    """Whether workers can be made here. Those of a `multiprocessing.Pool` may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class Worker:
    """A process that answers one node's messages."""

    def __init__(self, answer: Callable[[Message], Message]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        seed = int(np.random.randint(1 << 31))  # noqa: NPY002
        self._process = multiprocessing.get_context("fork").Process(
            target=_live_as_long_as_the_parent, args=(answer, theirs, seed)
        )
        with warnings.catch_warnings():  # of other threads, whose locks a fork does not use
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()
        theirs.close()

    def answer(self, message: Message, busy_nodes: int) -> Message:
        """Return the reply, computed on this node's share of the cores."""
        try:
            self._connection.send((message, max(1, cores() // busy_nodes)))
            return self._connection.recv()
        except (EOFError, OSError):
            raise RunError(
                "A node's process ended without an answer, most often for lack of memory. Resume "
                "the study with --nodes 1."
            ) from None

    def stop(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._process.join()


def _live_as_long_as_the_parent(
    answer: Callable[[Message], Message], connection: Connection, seed: int
) -> None:
    # Or the user's own draws from these global generators would be the same on every node.
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # The parent's streams may lead through its progress bar, whose lock was forked too.
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    # OpenMP would wait for ever for the helpers of a thread that was forked, so a new one works.
    threading.Thread(target=_serve, args=(answer, connection), daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()


def _serve(answer: Callable[[Message], Message], connection: Connection) -> None:
    torch = sys.modules.get("torch")
    allowed = torch.get_num_threads() if torch else 1
    try:
        while True:
            message, threads = connection.recv()
            if torch:
                torch.set_num_threads(min(threads, allowed))
            connection.send(answer(message))
    finally:
        os._exit(1)
