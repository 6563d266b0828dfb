"""Reading a risk out of what an app's `evaluate` returned, under either of Flower's APIs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from flwr.app import Message

from clients.protocol.errors import listing
from fedgen_flwr.flower.measured.client import RECORD, reported
from strategies.federation import error_of

ERROR_RATE = "error rate"
_COUNTS = ("num-examples", "num_examples")
_OTHER_MEASURES = re.compile(
    r"auc|auroc|aupr|f1|f[-_]?score|precision|recall|sensitivity|specificity|balanced|macro|dice"
    r"|jaccard|kappa|top[-_]?([2-9]|1\d)|(?<![a-z])(roc|bal|bacc|m?iou|m?ap|mcc|r2)(?![a-z])",
    re.IGNORECASE,
)
_LOWER_IS_BETTER = re.compile(r"loss|err|perplex|(?<![a-z])(r?mse|map?e|ppl|[wc]er)(?![a-z])", re.I)


class UnusableError(Exception):
    """Says what a client did, and the remedy."""


@dataclass(frozen=True)
class Score:
    """A risk on so many rows, and the `further` metrics that the user has named.

    Its `kind` is an error rate, 'loss', a metric's name, or '1 − ' and such a name.
    """

    risk: float
    rows: int
    kind: str = ERROR_RATE
    further: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_error_rate(self) -> bool:
        """Whether the risk is the share of rows that the model gets wrong."""
        return self.kind == ERROR_RATE


@dataclass(frozen=True)
class ClientAnswer:
    """One client's score on rows that did not train, and if it gave one, on those that did.

    It is `personal` if the model that it scores has parts that the client keeps.
    """

    name: str
    unseen: bool
    held: Score
    training: Score | None = None
    personal: bool = False


def from_mod(reply: Message | None, name: str) -> str | None:
    """Return what the client's mod added; None if it has none, or the client failed."""
    if reply is None or reply.has_error() or RECORD not in reply.content:
        return None
    return str(reply.content.config_records[RECORD].get(name, ""))


def read_score(reply: Message | None, accuracy: str, metrics: tuple[str, ...]) -> Score:
    """Return the score in a reply. `accuracy` names that metric, if the user has said which."""
    if reply is None:
        raise UnusableError("did not answer in time. Check the node, or raise timeout")
    if reply.has_error():
        raise UnusableError(
            f"failed to evaluate ({error_of(reply)}). Give it an evaluate that works"
        )
    if refusal := from_mod(reply, "refusal"):
        raise UnusableError(f"could not be scored, as {refusal.removesuffix('.')}")
    numbers = {k: float(v) for k, v in reported(reply).items() if isinstance(v, int | float)}
    if not (rows := examples_in(reply)) >= 1:
        raise UnusableError("scored no rows. Let its evaluate return their count as num-examples")

    if absent := [name for name in metrics if name not in numbers]:
        raise UnusableError(f"returned {listing(numbers)}, but no {absent[0]}. Correct metrics")
    further = {re.sub(r"\W", "_", name): numbers[name] for name in metrics}
    accuracies = [n for n in numbers if (n == accuracy if accuracy else "acc" in n.lower())]
    names = accuracies if accuracies or accuracy else [n for n in numbers if "loss" in n.lower()]
    names = names or ([] if accuracy else list(metrics[:1]))
    if len(names) != 1:
        raise UnusableError(
            f"returned {listing(numbers)}. Name its one accuracy with measured(accuracy=...)"
        )
    if not math.isfinite(value := numbers[names[0]]):
        raise UnusableError(f"returned {names[0]}={value}. Check its rows, or lower the step size")
    if not accuracies or _LOWER_IS_BETTER.search(names[0]):
        return Score(value, int(rows), "loss" if "loss" in names[0].lower() else names[0], further)
    if not 0 <= value <= 1:
        raise UnusableError(
            f"returned {names[0]}={value:g}. Let it return a share from 0 to 1, or name it with "
            "measured(metrics=[...])"
        )
    is_other = _OTHER_MEASURES.search(names[0])
    return Score(1 - value, int(rows), f"1 − {names[0]}" if is_other else ERROR_RATE, further)


def examples_in(reply: Message) -> float:
    """Return the count of examples that a client reports; 0 if it reports none."""
    counts = (reported(reply).get(name) for name in _COUNTS)
    return next((count for count in counts if isinstance(count, int | float)), 0)


def name_in(reply: Message | None) -> str:
    """Return what a client's mod calls it, or ''."""
    name = from_mod(reply, "name") or ""
    return f"client {name}" if name.isdigit() else name
