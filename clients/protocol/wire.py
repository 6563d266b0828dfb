"""Requests and replies as Flower records."""

from typing import Any, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from clients.protocol.codec import pack, unpack
from clients.protocol.errors import InputError, RunError
from clients.protocol.messages import Failure, Request, RoundRequest, SumColumns

VERSION = 3
"""Changes whenever a server and a node of different releases would misread each other."""

_INLINE_BYTES = 1 << 20


def message_type(request: Request) -> str:
    """Return the Flower message type of a request."""
    if isinstance(request, RoundRequest) and not request.buffers_only:
        return "train" if request.assignments.trains.any() else "evaluate"
    return (
        "query.statistics" if isinstance(request, SumColumns | RoundRequest) else "query.describe"
    )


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
    return RecordDict({"fedgen": record})


def _header(content: RecordDict) -> ConfigRecord:
    # Not through `config_records` or `array_records`: each of those views is a reference cycle,
    # which would keep a round's models in memory until the next garbage collection.
    record = content.get("fedgen")
    return record if isinstance(record, ConfigRecord) else ConfigRecord()


def failed_site(content: RecordDict) -> str:
    """Return the name of the site whose failure this is, or ''."""
    return str(_header(content).get("site", ""))


def from_content(content: RecordDict) -> Any:
    """Unwrap a request or a reply, raising the failure that it may hold."""
    record = _header(content)
    prefix = f"Site {site}: " if (site := failed_site(content)) else ""
    if "failure" in record:
        raise (InputError if record["bad-input"] else RunError)(f"{prefix}{record['failure']!s}")
    if record.get("version") != VERSION:
        raise InputError(
            f"The other side does not speak version {VERSION} of FedGen's protocol. "
            "Install the same release on the server and at every site."
        )
    inline = cast("bytes | None", record.get("blob"))
    return unpack(inline or cast("ArrayRecord", content["blob"])["blob"].data)
