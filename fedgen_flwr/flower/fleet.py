"""A site's process, which stays up.

Flower's own SuperNode downloads the app bundle and starts a Python on it for each message. This
node never asks for the bundle: the ClientApp that it was given answers every message.
"""

import gc
import logging
import time
from collections.abc import Mapping
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.task_identity import TaskIdentity

from clients.learners.allocator import return_freed_memory
from clients.protocol.errors import RunError
from clients.protocol.wire import PING
from fedgen_flwr.flower.connection import (
    SHORTEST_PAUSE,
    Connection,
    StudyEndedError,
    shorten_back_off,
)

_LONGEST_PAUSE = 3.0
_RESTING_AFTER = 5.0
_log = logging.getLogger("flwr")


def serve(app: ClientApp, config: Mapping[str, Any], connection: Connection) -> None:
    """Answer messages one at a time, and in their order. `strategies/pings.py` relies on both."""
    shorten_back_off()
    _log.info("SuperNode ID: %s", connection.node.node_id)
    last_work, last_run, is_resting = -float("inf"), 0, True
    while True:
        if not (arrived := connection.next_message()):
            # Polling costs the SuperLink, so it is quick only while a study is under way.
            idle = time.monotonic() - last_work
            if idle > _RESTING_AFTER and not is_resting:  # or it would hold its peak for months
                gc.collect()
                return_freed_memory()
                is_resting = True
            time.sleep(min(SHORTEST_PAUSE + idle / 20, _LONGEST_PAUSE))
            continue
        envelope, outline = arrived
        run = envelope.metadata.run_id
        TaskIdentity.run_id, TaskIdentity.task_id = run, 1
        TaskIdentity.node_id = connection.node.node_id
        _log.info("Answering a message: %s", envelope.metadata.message_type)
        try:
            connection.send(_reply(app, config, connection, envelope, outline))
        except StudyEndedError:
            _log.info("The study has been stopped, so its message is dropped.")
        except RunError:
            raise
        except Exception as error:  # the server notices that, and asks again
            _log.error("The reply could not be sent: %s", error)
        # Each HTTP response is a reference cycle that holds both bodies. Going through the old
        # objects too takes a tenth of a second, so that is done once for each study.
        gc.collect(1 if run == last_run else 2)
        last_work, last_run, is_resting = time.monotonic(), run, False


def _reply(
    app: ClientApp,
    config: Mapping[str, Any],
    connection: Connection,
    envelope: Message,
    outline: ObjectTree,
) -> Message:
    run, node = envelope.metadata.run_id, connection.node.node_id
    try:
        message = connection.download(run, outline)
        if message.metadata.message_type == PING:
            return Message(RecordDict(), reply_to=message)
        return app(message, Context(run, node, dict(config), RecordDict(), {}))
    except (StudyEndedError, RunError):
        raise
    except Exception as error:
        _log.error("The message could not be answered: %s", error)
        reason = f"The site could not take the message ({type(error).__name__})."
        return Message(Error(ErrorCode.MESSAGE_UNAVAILABLE, reason), reply_to=envelope)
