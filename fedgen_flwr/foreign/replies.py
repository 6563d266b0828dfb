"""Reading a risk out of what an app's `evaluate` returned, under either of Flower's APIs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from flwr.app import Message

from clients.protocol.errors import listing
from fedgen_flwr.foreign.client import RECORD

_COUNTS = ("num-examples", "num_examples")


class UnusableError(Exception):
    """Says what a client did, and the remedy."""


@dataclass(frozen=True)
class Score:
    """A risk on so many rows. It is an error rate if the app reports an accuracy, else its loss."""

    risk: float
    rows: int
    is_error_rate: bool = True


def from_mod(reply: Message | None, field: str) -> str | None:
    """Return what the client's mod added; None if it has none, or the client failed."""
    if reply is None or reply.has_error() or RECORD not in reply.content:
        return None
    return str(reply.content.config_records[RECORD][field])


def read_score(reply: Message | None, accuracy: str) -> Score:
    """Return the score in a reply. `accuracy` names that metric, if the user has said which."""
    if reply is None:
        raise UnusableError("did not answer in time. Check the node, or raise timeout")
    if reply.has_error():
        reason = (reply.error.reason or "no reason").strip().splitlines()[-1][:300]
        raise UnusableError(f"failed to evaluate ({reason}). Give it an evaluate that works")
    records: list[Mapping[str, object]] = [
        *reply.content.metric_records.values(),
        *reply.content.config_records.values(),
    ]
    numbers = {k: float(v) for r in records for k, v in r.items() if isinstance(v, int | float)}
    rows = next((numbers[name] for name in _COUNTS if name in numbers), 0)
    if not rows >= 1:
        raise UnusableError("scored no rows. Let its evaluate return their count as num-examples")

    accuracies = [n for n in numbers if (n == accuracy if accuracy else "acc" in n.lower())]
    names = accuracies if accuracies or accuracy else [n for n in numbers if "loss" in n.lower()]
    if len(names) != 1:
        raise UnusableError(
            f"returned {listing(numbers)}. Name its one accuracy with measured(accuracy=...)"
        )
    if not math.isfinite(value := numbers[names[0]]):
        raise UnusableError(f"returned {names[0]}={value}. Check its rows, or lower the step size")
    if accuracies and not 0 <= value <= 1:
        raise UnusableError(f"returned {names[0]}={value:g}. Let it return a share from 0 to 1")
    return Score(1 - value if accuracies else value, int(rows), bool(accuracies))
