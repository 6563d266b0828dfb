"""Requests and replies as Flower records."""

from typing import Any, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from clients.protocol.codec import pack, unpack
from clients.protocol.errors import InputError, RunError
from clients.protocol.messages import Failure, Request, RoundRequest

VERSION = 9
"""Changes whenever a server and a node of different releases would misread each other."""

PING = "query.ping"
"""The type of an empty message that a site answers at once, with an empty reply."""

_INLINE_BYTES = 1 << 20


def message_type(request: Request) -> str:
    """Return the Flower message type of a request."""
    if not isinstance(request, RoundRequest):
        return "query.describe"
    if request.assignments.trains.any():
        return "train"
    return "evaluate" if request.round else "query.statistics"


def to_content(value: object) -> RecordDict:
    """Wrap a request or a reply.

    Flower moves each record, array and chunk in a round trip of its own. So everything is one
    blob, which rides inside the record unless it is large enough to need chunks.
    """
    blob = pack(value)
    if len(blob) <= _INLINE_BYTES:
        return RecordDict({"fedgen": ConfigRecord({"version": VERSION, "blob": blob})})
    return RecordDict(
        {
            "fedgen": ConfigRecord({"version": VERSION}),
            "blob": ArrayRecord({"blob": Array("uint8", (len(blob),), "safetensors", blob)}),
        }
    )


def reply_content(reply: object, site: str) -> RecordDict:
    """Wrap a node's reply. A failure goes as plain fields, which every release can read."""
    if not isinstance(reply, Failure):
        return to_content(reply)
    record = ConfigRecord({"failure": reply.reason, "site": site, "bad-input": reply.is_bad_input})
    record["version"] = VERSION
    return RecordDict({"fedgen": record})


def _header(content: RecordDict) -> ConfigRecord:
    # Not through `config_records` or `array_records`: each of those views is a reference cycle,
    # which would keep a round's models in memory until the next garbage collection.
    record = content.get("fedgen")
    return record if isinstance(record, ConfigRecord) else ConfigRecord()


def failed_site(content: RecordDict) -> str:
    """Return the name of the site whose failure this is, or ''."""
    return str(_header(content).get("site", ""))


def request_from(content: RecordDict) -> Request:
    """At a node: unwrap a request, or refuse it if this release cannot serve its sender's."""
    if not isinstance(version := _header(content).get("version"), int):
        raise InputError("The message is not FedGen's, and this node answers no other app.")
    if version != VERSION:
        raise InputError(
            f"The server speaks version {version} of FedGen's protocol, and this node {VERSION}. "
            f"Upgrade FedGen {'on the server' if version < VERSION else 'at this site'}."
        )
    return from_content(content)


def from_content(content: RecordDict) -> Any:
    """Unwrap a request or a reply, raising the failure that it may hold."""
    record = _header(content)
    site = failed_site(content)
    prefix = f"Site {site}: " if site else ""
    if "version" not in record:  # the first two releases sent none with a failure
        raise InputError(f"{prefix}A node has an earlier release of FedGen. Upgrade it there.")
    if "failure" in record:
        raise (InputError if record["bad-input"] else RunError)(f"{prefix}{record['failure']!s}")
    inline = cast("bytes | None", record.get("blob"))
    return unpack(inline or cast("ArrayRecord", content["blob"])["blob"].data)
