"""Flower's `Grid` on one machine, without Ray."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from clients.app import one_blas_thread
from clients.learners.registry import learners_survive_fork
from fedgen_flwr.flower.engines.workers import Worker, can_fork

_RUN_ID = _SERVER_ID = 1
_FIRST_NODE_ID = 100
_APP_RAISED = 2
_SHORT_EXCHANGE_SECONDS = 0.02


class LocalGrid(Grid):
    """Delivers messages to a ClientApp in this process.

    Args:
        app: What every node runs.
        node_configs: One for each node.
        threads: Whether nodes work at the same time, which their learners must then allow.
        forks: Whether they do so in processes of their own, if their learners survive that.
    """

    run = Run.create_empty(_RUN_ID)

    def __init__(
        self,
        app: ClientApp,
        node_configs: Iterable[dict[str, bool | float | int | str]],
        *,
        threads: bool = False,
        forks: bool = False,
    ) -> None:
        self._app, self._threads, self._forks = app, threads, forks and can_fork()
        self._workers: dict[int, Worker] = {}
        self._contexts = {
            node: Context(_RUN_ID, node, config, RecordDict(), {})
            for node, config in enumerate(node_configs, _FIRST_NODE_ID)
        }
        self._ids, self._pushed_at = itertools.count(), 0.0
        self._replies: dict[str, Future[Message]] = {}
        try:
            _ = TaskIdentity.run_id
        except RuntimeError:  # a message cannot be built without these; this import is private
            TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, _SERVER_ID, 1

    @classmethod
    def simulating(
        cls, app: ClientApp, nodes: int, *, threads: bool = False, forks: bool = False
    ) -> "LocalGrid":
        """Return a grid whose nodes are configured as in Flower's simulation."""
        return cls(
            app,
            ({"partition-id": at, "num-partitions": nodes} for at in range(nodes)),
            threads=threads,
            forks=forks,
        )

    def serve(self, server: ServerApp) -> None:
        """Run a ServerApp to its end."""
        try:
            with one_blas_thread():  # held throughout, as the nodes' limits may end in any order
                server(self, Context(_RUN_ID, _SERVER_ID, {}, RecordDict(), {}))
        finally:
            while self._workers:
                self._workers.popitem()[1].stop()

    def set_run(self, run: Run) -> None:
        self.run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        batch, ids = list(messages), []
        forked = self._fork_for(batch)
        # Threads with little to compute would only wait for Python's lock.
        in_threads = self._threads and time.monotonic() - self._pushed_at > _SHORT_EXCHANGE_SECONDS
        self._pushed_at = time.monotonic()
        for message in batch:
            id_ = str(next(self._ids))
            ids.append(id_)
            vars(message.metadata)["_message_id"] = id_  # as Flower's own grids do
            reply = self._replies[id_] = Future()
            answer = partial(self._answer, message)
            if forked:
                worker = self._workers[message.metadata.dst_node_id]
                answer = partial(worker.answer, message, len(batch))
            if forked or (in_threads and len(batch) > 1):
                # A daemon, so that Ctrl-C need not wait for a long round.
                threading.Thread(target=_deliver, args=(answer, reply), daemon=True).start()
            else:
                _deliver(answer, reply)
        return ids

    def _fork_for(self, batch: list[Message]) -> bool:
        """Start the workers of a round that several nodes share, and say if this is such a round.

        By then this process has read the data and built the learners, so no worker does it again.
        """
        nodes = {m.metadata.dst_node_id for m in batch if "query" not in m.metadata.message_type}
        if not (self._forks and len(nodes) == len(batch) > 1 and learners_survive_fork()):
            return False
        for node in nodes - self._workers.keys():
            self._workers[node] = Worker(self._answer)
        return True

    def _answer(self, message: Message) -> Message:
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except Exception as error:  # Flower's own engines answer with it too
            return Message(Error(_APP_RAISED, repr(error)), reply_to=message)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ids = list(message_ids)
        while wait([self._replies[id_] for id_ in ids], timeout=0.2).not_done:
            continue  # in short waits, which Ctrl-C can break on every platform
        return [self._replies.pop(id_).result() for id_ in ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))


def _deliver(answer: Callable[[], Message], reply: "Future[Message]") -> None:
    try:
        reply.set_result(answer())
    except Exception as error:
        reply.set_exception(error)
