"""A site's process, which stays up, and all that it needs of Flower that is not public.

Flower's own SuperNode downloads the app bundle and starts a Python on it for each message. This
node speaks the same Fleet API, but never asks for the bundle: the ClientApp that it was given
answers every message.
"""

import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_connection import http_request_response

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 3.0
_log = logging.getLogger("flwr")


def shorten_back_off() -> None:
    """Ask again sooner for a message's content, which follows the message by a moment.

    Flower waits a second, which would be most of an exchange.
    """
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        assert pull.__kwdefaults__
        pull.__kwdefaults__["initial_backoff"] = _SHORTEST_PAUSE


def serve(
    app: ClientApp,
    config: Mapping[str, Any],
    address: str,
    authority: Path,
    key: ec.EllipticCurvePrivateKey,
) -> None:
    """Answer a SuperLink's messages, one at a time, until the connection fails for good."""
    shorten_back_off()
    keys = key, key.public_key()
    with http_request_response(address, False, str(authority), keys) as connection:
        node, receive, send, _, _, pull, push, confirm = connection
        _log.info("SuperNode ID: %s", node)
        last_work = -float("inf")
        while True:
            if not (arrived := receive()):
                # Polling costs the SuperLink, so it is quick only while a study is under way.
                idle = time.monotonic() - last_work
                time.sleep(min(_SHORTEST_PAUSE + idle / 20, _LONGEST_PAUSE))
                continue
            (envelope, tree), began = arrived, time.monotonic()
            run = envelope.metadata.run_id
            TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run, node, 1
            _log.info("Answering a message: %s", envelope.metadata.message_type)
            try:
                message = inflatable_utils.pull_and_inflate_object_from_tree(
                    tree, partial(pull, run), partial(confirm, run), return_type=Message
                )
                vars(message.metadata)["_message_id"] = tree.object_id
                reply = app(message, Context(run, node, dict(config), RecordDict(), {}))
            except Exception as error:
                _log.error("The message could not be answered: %s", error)
                reason = f"The site could not take the message ({type(error).__name__})."
                reply = Message(Error(ErrorCode.MESSAGE_UNAVAILABLE, reason), reply_to=envelope)
            try:
                vars(reply.metadata)["_message_id"] = reply.object_id
                wanted, session = send(reply, get_object_tree(reply), time.monotonic() - began)
                inflatable_utils.push_objects(
                    get_all_nested_objects(reply),
                    partial(push, run, session),
                    object_ids_to_push=wanted,
                )
            except Exception as error:  # as when the study has been stopped meanwhile
                _log.error("The reply could not be sent: %s", error)
            last_work = time.monotonic()
