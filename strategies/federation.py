"""The server's view of the nodes: finding them, and getting an answer out of each."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flwr.app import DEFAULT_TTL, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError

from clients.protocol import wire
from clients.protocol.errors import InputError, Note, RunError, listing
from clients.protocol.messages import Describe, Description, Inspect, Request
from strategies.data_summary import DataSummary, summarise_data
from strategies.pings import Pings

_ATTEMPTS = 4
_LONGEST_REASON = 300
_LONGEST_PAUSE = 0.25
_ROLL_CALL_SECONDS = 2.0
_NOT_OUR_APP = (
    "A node's ClientApp does not answer FedGen's message `describe`. Build it with "
    "fedgen_flwr.make_client_app, or keep your own Strategy and wrap your ServerApp in "
    "fedgen_flwr.measured."
)


@dataclass(frozen=True)
class Timeouts:
    """Which sites to expect, and the seconds to wait for an absent one and for a reply."""

    sites: tuple[str, ...] = ()
    wait: float = 300
    timeout: float = 3600


class SitesAwayError(RunError):
    """Some sites did not answer by the deadline."""

    def __init__(self, sites: Iterable[str], reason: str) -> None:
        self.sites = sorted(set(sites))
        super().__init__(
            f"Site {listing(self.sites)} {reason}. Bring it back, or set on-missing=continue."
        )


@dataclass
class _Pending:
    """A message that awaits its reply. Any of `ids`, one for each attempt, may bring it."""

    message: Message
    site: str
    ids: list[str] = field(default_factory=list)
    sent_at: float | None = None
    away_since: float | None = None
    attempts: int = 0

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class Federation:
    """Sends requests over a Flower grid. Clients keep no state, so a retry is exact."""

    data_summary: DataSummary
    _describe: Describe

    def __init__(self, grid: Grid, timeouts: Timeouts, tell: Callable[[Note], None]) -> None:
        self._grid, self._timeouts, self._tell = grid, timeouts, tell
        self._described: dict[int, Description] = {}
        self._bystanders: set[int] = set()
        self.exchanges = 0

    def discover(self, request: Describe) -> DataSummary:
        """Wait for the nodes up to the deadline, and merge what they say of their data."""
        self._describe, self._described = request, {}
        deadline, announced = time.monotonic() + self._timeouts.wait, ""
        while (missing := self._missing(self._meet())) is not None:
            if time.monotonic() > deadline:
                raise RunError(
                    f"After wait={self._timeouts.wait:g} seconds, {missing}. Start the sites "
                    "and check their logs, or raise wait."
                )
            if missing != announced and (self._timeouts.sites or self._described):
                self._tell(Note(f"Waiting: {missing}.", "progress"))
            announced = missing
            time.sleep(_LONGEST_PAUSE)
        expected = self._timeouts.sites
        found = {d.site: d for d in self._described.values() if not expected or d.site in expected}
        self.data_summary = summarise_data(list(found.values()), request)
        return self.data_summary

    def _meet(self) -> list[Description]:
        """Ask the nodes that are new to describe themselves; return those that are online."""
        online = sorted(set(self._grid.get_node_ids()) - self._bystanders)
        new = [node for node in online if node not in self._described]
        if new and all(d.site for d in self._described.values()):
            asked = [self.message(node, self._describe, str(node)) for node in new]
            for reply in self._collect(asked, patient=False):
                node, failed = int(reply.metadata.group_id), wire.failed_site(reply.content)
                if failed and self._timeouts.sites and failed not in self._timeouts.sites:
                    self._bystanders.add(node)  # its data need not suit a study that it is not in
                else:
                    self._described[node] = wire.from_content(reply.content)
        return [self._described[node] for node in online if node in self._described]

    def _missing(self, found: list[Description]) -> str | None:
        names = [description.site for description in found]
        if "" in names and (self._timeouts.sites or any(names)):
            raise InputError(
                "Some nodes are simulated, but sites were expected. Start every site with "
                "`fedgen deploy site`, or leave out the key sites."
            )
        if "" in names:
            return None
        if twice := [name for name in names if names.count(name) > 1]:
            return f"two nodes are both named {twice[0]!r}"
        if self._timeouts.sites:
            absent = [site for site in self._timeouts.sites if site not in names]
            if not absent:
                return None
            return f"missing {listing(absent)}; found {listing(names) or 'none'}"
        if not found:
            return "no node has connected"
        if not (expected := found[0].nodes):
            raise InputError(
                "The nodes are real sites, so say which must take part. Those connected now are "
                f"sites='{','.join(sorted(names))}'."
            )
        return f"{len(found)} of {expected} nodes were found" if len(found) < expected else None

    def simulated_nodes(self) -> list[int]:
        """Return the nodes of a simulation that have registered so far."""
        return sorted(self._grid.get_node_ids())

    def node_of(self, site: str) -> int:
        """Return the node under which a site was last seen."""
        return {description.site: node for node, description in self._described.items()}[site]

    def message(self, node: int, request: Request, tag: str) -> Message:
        """Address a request. Its reply will have `tag` as its group id."""
        return self._addressed(wire.to_content(request), node, wire.message_type(request), tag)

    def _addressed(self, content: RecordDict, node: int, kind: str, tag: str) -> Message:
        """Let a message live as long as its reply is awaited, which may exceed Flower's default."""
        ttl = max(_ATTEMPTS * (self._timeouts.timeout + self._timeouts.wait), DEFAULT_TTL)
        return Message(content, node, kind, ttl=ttl, group_id=tag)

    def ask(self, request: Inspect) -> Any:
        """Return the first node's reply."""
        site = self.data_summary.descriptions[0].site
        (reply,) = self.exchange([self.message(self.node_of(site), request, site)])
        return wire.from_content(reply.content)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Return the replies in the order of the messages, retrying what gets lost."""
        return self._collect(messages, patient=True)

    def _collect(self, messages: Sequence[Message], *, patient: bool) -> list[Message]:
        """Unless `patient`, give up on a node at its first error or after `wait` seconds."""
        self.exchanges += 1
        waiting = {}
        for index, message in enumerate(messages):
            described = self._described.get(message.metadata.dst_node_id)
            waiting[index] = _Pending(message, described.site if described else "")
        self._send(list(waiting.values()))
        replies: dict[int, Message] = {}
        began = roll_call = time.monotonic()
        pings = Pings(self._grid)
        while waiting:
            owners = {id_: index for index, pending in waiting.items() for id_ in pending.ids}
            arrived = list(self._grid.pull_messages([*owners, *pings.ids])) if owners else []
            for reply in arrived:
                # An error reply may name another source, so match on the message's id.
                if (index := owners.get(reply.metadata.reply_to_message_id, -1)) not in waiting:
                    continue
                if not reply.has_error():
                    replies[index] = reply
                    del waiting[index]
                elif patient:
                    waiting[index].ids.remove(reply.metadata.reply_to_message_id)
                    _note_failure(waiting[index], error_of(reply))
                else:
                    self._give_up_on_description(reply)
                    del waiting[index]
            self._find_lost_messages(list(waiting.values()), pings, arrived)
            now = time.monotonic()
            if not patient and self._timeouts.sites and now - began > max(self._timeouts.wait, 60):
                break
            if patient and waiting and now - roll_call > _ROLL_CALL_SECONDS:
                self._look_after(list(waiting.values()))
                roll_call = now
            if waiting and not arrived:
                time.sleep(min(0.001 + (now - began) / 20, _LONGEST_PAUSE))
        return [replies[index] for index in sorted(replies)]

    def _give_up_on_description(self, reply: Message) -> None:
        if re.search("No query function|Invalid message type", reply.error.reason or ""):
            raise InputError(_NOT_OUR_APP)
        self._tell(Note(f"A node could not describe its data: {error_of(reply)}"))

    def _find_lost_messages(
        self, waiting: list[_Pending], pings: Pings, arrived: list[Message]
    ) -> None:
        """Ping the real sites that are silent, and send again what a ping has overtaken."""
        answered = pings.answered(arrived)
        for pending in waiting:
            node = pending.node
            if not self._timeouts.sites or pending.sent_at is None:
                continue
            if any(own == node and sent_at > pending.sent_at for own, sent_at in answered):
                _note_failure(pending, "the message was lost on its way")
                self._send_again(pending, node)
            else:
                with suppress(ObjectPushError):
                    pings.send_if_due(node, pending.sent_at)

    def _send_again(self, pending: _Pending, node: int) -> None:
        self._tell(Note(f"Sending a message to {pending.site or 'a node'} again.", "progress"))
        old, content = pending.message.metadata, pending.message.content
        pending.message = self._addressed(content, node, old.message_type, old.group_id)
        self._send([pending])

    def _send(self, waiting: list[_Pending]) -> None:
        try:
            ids = list(self._grid.push_messages([pending.message for pending in waiting]))
        except ObjectPushError:  # the SuperLink restarted half-way, so they are sent again
            ids = [""] * len(waiting)
        if len(ids) != len(waiting):
            raise RunError("The SuperLink refused a message as too large. Lower memory.")
        for pending, id_ in zip(waiting, ids, strict=True):
            pending.attempts += 1
            if id_:  # Flower gives no id for a node that is offline
                pending.ids.append(id_)
                pending.sent_at = time.monotonic()

    def _look_after(self, waiting: list[_Pending]) -> None:
        """Send again what failed or went unanswered, once its site is there."""
        online, now = set(self._grid.get_node_ids()), time.monotonic()
        wait, timeout = self._timeouts.wait, self._timeouts.timeout
        if any(pending.site and self.node_of(pending.site) not in online for pending in waiting):
            self._meet()  # without node authentication, a site comes back under a new id
        for pending in waiting:
            node = self.node_of(pending.site) if pending.site else pending.node
            if pending.site and node not in online:
                if pending.away_since is None:
                    self._tell(Note(f"Site {pending.site} is away; waiting {wait:g} s."))
                    pending.away_since, pending.sent_at = now, None
                continue
            pending.away_since = None
            late = pending.site and now - (pending.sent_at or now) > timeout
            if late and pending.attempts >= _ATTEMPTS:
                reason = f"did not answer {_ATTEMPTS} times within timeout={timeout:g} s"
                raise SitesAwayError([pending.site], reason)
            if late or pending.sent_at is None:
                self._send_again(pending, node)
        away = [p.site for p in waiting if p.away_since is not None and now - p.away_since >= wait]
        if away:
            raise SitesAwayError(away, f"stayed away for wait={wait:g} s")


def _note_failure(pending: _Pending, reason: str) -> None:
    """Mark a message as due again, or give up on its node."""
    pending.sent_at = None
    if pending.attempts >= _ATTEMPTS:
        reason = f"failed {_ATTEMPTS} times ({reason})"
        if pending.site:
            raise SitesAwayError([pending.site], reason)
        raise RunError(f"A node {reason}.")


def error_of(reply: Message) -> str:
    """Return the last line of a failed reply's traceback."""
    reason = (reply.error.reason or "").strip() or f"error {reply.error.code}"
    return reason.splitlines()[-1][:_LONGEST_REASON]
