"""A site's connection to the SuperLink, over Flower's Fleet API, which is not public.

Flower's own connection gives up on several passing faults, some of them silently. This one repeats
every call until it is answered, and ends only with a message that names the cause.
"""

import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils, inflatable_utils
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from clients.protection.policy import DIFFERENCE
from clients.protocol.errors import RunError

SHORTEST_PAUSE = 0.03
_LONGEST_RETRY_PAUSE = 10
_HEARTBEAT_SECONDS = HEARTBEAT_DEFAULT_INTERVAL / 2
UNKNOWN_KEY = (
    "The server does not accept this site's key. Ask its operator to run `flwr supernode register` "
    f"for this site, or ask whether it has been removed. If so, mind this: {DIFFERENCE}"
)
_log = logging.getLogger("flwr")
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class StudyEndedError(Exception):
    """The study that a message belongs to has been stopped, or has finished."""


def shorten_back_off() -> None:
    """Ask again sooner for a message's content, which follows the message by a moment.

    Flower waits a second, which would be most of an exchange.
    """
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        assert pull.__kwdefaults__
        pull.__kwdefaults__["initial_backoff"] = SHORTEST_PAUSE


class Connection:
    """The calls of one site, which signs them with `key`."""

    def __init__(
        self, address: str, trust: ssl.SSLContext, key: ec.EllipticCurvePrivateKey, timeout: float
    ) -> None:
        interceptors = (
            RuntimeVersionHttpInterceptor(component_name="SuperNode"),
            NodeAuthHttpInterceptor(key, key.public_key()),
        )
        self._client = FleetHttpClient(
            f"https://{address}", interceptors=interceptors, verify=trust, timeout=timeout
        )
        self._address, self._public_key = address, public_key_to_bytes(key.public_key())
        self._closed = threading.Event()
        self.node = Node()

    def close(self) -> None:
        """End the heartbeat and all retries."""
        self._closed.set()
        self._client.close()

    def ask_about_key(self) -> httpx.Response:
        """Ask to be activated with a heartbeat that is not allowed, so that nothing is activated.

        Flower looks the key up first. It answers 400 if it knows the key, and otherwise 412.
        """
        try:
            self._client.ActivateNode(fleet_pb2.ActivateNodeRequest(public_key=self._public_key))
        except httpx.HTTPStatusError as refusal:
            return refusal.response
        raise RunError(f"{self._address} is not this FedGen's SuperLink. Check the address.")

    @contextmanager
    def online(self, on_heartbeat: Callable[[], object]) -> Iterator[None]:
        """Go online, and call `on_heartbeat` whenever the SuperLink has confirmed that."""
        self.node = Node(node_id=self._activate())
        threading.Thread(target=self._send_heartbeats, args=(on_heartbeat,), daemon=True).start()
        try:
            yield
        finally:
            self._closed.set()
            with suppress(httpx.HTTPError):
                request = fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id)
                self._client.DeactivateNode(request)

    def _activate(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        while True:
            try:
                return self._call(self._client.ActivateNode, request).node_id
            except httpx.HTTPStatusError as refusal:
                if refusal.response.status_code != httpx.codes.PRECONDITION_FAILED:
                    raise
                if self.ask_about_key().status_code != httpx.codes.BAD_REQUEST:
                    raise RunError(UNKNOWN_KEY) from None
            _log.warning(
                "The server still counts this site as online. After a crash that passes within a "
                "minute. If it does not, another process runs with this site's key."
            )
            self._closed.wait(_LONGEST_RETRY_PAUSE)

    def _send_heartbeats(self, on_heartbeat: Callable[[], object]) -> None:
        request = SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        while not self._closed.is_set():
            try:
                if self._call(self._client.SendNodeHeartbeat, request).success:
                    on_heartbeat()
            except Exception as error:  # if it lasts, it also ends the next call for a message
                _log.warning("A heartbeat failed: %s", error)
            self._closed.wait(_HEARTBEAT_SECONDS)

    def next_message(self) -> tuple[Message, ObjectTree] | None:
        """Return the oldest waiting message without its content, and that content's outline."""
        found = self._call(self._client.PullMessages, fleet_pb2.PullMessagesRequest(node=self.node))
        if not found.messages_list:
            return None
        return message_from_proto(found.messages_list[0]), found.message_object_trees[0]

    def download(self, run: int, outline: ObjectTree) -> Message:
        """Return a message with its content."""
        pull = inflatable_protobuf_utils.make_pull_object_fn_protobuf(
            partial(self._call, self._client.PullObject), self.node, run
        )
        confirm = inflatable_protobuf_utils.make_confirm_message_received_fn_protobuf(
            partial(self._call, self._client.ConfirmMessageReceived), self.node, run
        )
        message = inflatable_utils.pull_and_inflate_object_from_tree(
            outline, pull, confirm, return_type=Message
        )
        vars(message.metadata)["_message_id"] = outline.object_id
        return message

    def send(self, reply: Message) -> None:
        """Send a reply, and then its content."""
        vars(reply.metadata)["_message_id"] = reply.object_id
        envelope = remove_content_from_message(reply) if reply.has_content() else reply
        request = fleet_pb2.PushMessagesRequest(
            node=self.node,
            messages_list=[message_to_proto(envelope)],
            message_object_trees=[get_object_tree(reply)],
        )
        self._call(self._client.PushMessages, request)

        # If a response was lost and its call repeated, the SuperLink lists no wanted objects, or
        # says that one was not stored. So push all of them, and let it find their session.
        def push(object_id: str, content: bytes) -> None:
            run = reply.metadata.run_id
            request = PushObjectRequest(
                node=self.node, run_id=run, object_id=object_id, object_content=content
            )
            self._call(self._client.PushObject, request)

        inflatable_utils.push_objects(get_all_nested_objects(reply), push)

    def _call(self, method: Callable[[_Request], _Response], request: _Request) -> _Response:
        """Repeat a call while the network, the proxy or the SuperLink is at fault."""
        pause = 0.5
        while True:
            try:
                return method(request)
            except httpx.HTTPStatusError as error:
                _refuse_if_known(error.response)
                if not error.response.is_server_error:
                    raise
                fault = f"HTTP {error.response.status_code}"
            except httpx.TransportError as error:
                fault = str(error) or type(error).__name__
                if "CERTIFICATE_VERIFY_FAILED" in fault:
                    raise RunError(
                        f"The server's certificate is not trusted ({fault}). If it has been "
                        "renewed, start this site again, with the new ca.crt in its folder."
                    ) from None
            _log.warning("No answer from %s (%s). Trying again.", self._address, fault)
            if self._closed.wait(pause):
                raise RunError("The site is stopping.")
            pause = min(2 * pause, _LONGEST_RETRY_PAUSE)


def _refuse_if_known(response: httpx.Response) -> None:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise RunError(
            "The server no longer admits this site (HTTP 401). Either this machine's clock is off, "
            "or the site has been removed. `fedgen deploy check` says which."
        )
    if response.status_code == httpx.codes.FORBIDDEN:
        raise StudyEndedError
