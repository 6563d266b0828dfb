"""The server's side of secure sums: adding masked replies, of which it can read only the total.

`clients/protection/masks.py` is a party's side.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from clients.protocol import fixed_point, wire
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import RunError
from clients.protocol.messages import (
    ColumnSums,
    CountCells,
    MaskedReply,
    Masking,
    RoundReply,
    RoundRequest,
    Shape,
    SumColumns,
)
from strategies.federation import Federation

_ROUNDING = 1e-14
"""A scatter below this share of the sum of squares is the rounding of their difference."""


def new_identifier() -> str:
    """Return what no exchange has had before, also in a study that is resumed."""
    return secrets.token_hex(16)


def total(replies: Sequence[object]) -> Any:
    """Return the parties' total, in the form of their outline."""
    masked = [reply for reply in replies if isinstance(reply, MaskedReply)]
    if len(masked) < len(replies) or any(
        (reply.outline, reply.words.shape) != (masked[0].outline, masked[0].words.shape)
        for reply in masked
    ):
        raise RunError("The sites did not all send the same sums, so their masks cannot cancel.")
    numbers = reduce(fixed_point.add, (reply.words for reply in masked))
    if numbers[-1].any():
        raise RunError("The sites' masks did not cancel, so the total was not used.")
    values, start = fixed_point.decode(numbers), 0

    def next_array(shape: Shape) -> Array:
        nonlocal start
        own = slice(start, start := start + math.prod(shape.sizes))
        return values[own].reshape(shape.sizes)

    return fixed_point.map_leaves(masked[0].outline, next_array)


def ask_for_total(federation: Federation, request: SumColumns | CountCells) -> Arrays:
    """Return the total of all real sites' masked sums."""
    identifier = new_identifier()
    messages = [
        federation.message(
            federation.node_of(party), replace(request, masking=Masking(identifier, party)), party
        )
        for party, _ in request.setup.mask_keys
    ]
    return dict(total([wire.from_content(r.content) for r in federation.exchange(messages)]))


def column_totals(federation: Federation, request: SumColumns) -> ColumnSums:
    """Return the sums over the reserved slices, as if all sites were one client."""
    sums = ask_for_total(federation, request)
    count, values, squares = sums["moments"]
    scatter = squares - values**2 / np.maximum(count, 1)
    sums["moments"][2] = np.where(scatter < _ROUNDING * squares, 0, scatter)
    on_grid = sums.pop("cells")
    return ColumnSums(("",), {name: own[None] for name, own in sums.items()}, on_grid)


def unmask_round(parts: Sequence[RoundRequest], replies: Sequence[Any]) -> list[RoundReply]:
    """Return replies that add up as plain ones do: the first has the totals, the others none.

    Every party gets the mean of each masked loss as its own, which leaves their mean as it is.
    """
    by_run, found = total(replies), [reply.by_site for reply in replies]
    for part, reply in zip(parts, found, strict=True):
        if "models" in by_run[0]:
            reply.models = np.array([sums["models"] for sums in by_run]) * (reply is found[0])
        for number, sums in enumerate(by_run):
            own = part.assignments.of_run(number)
            for rows, losses in sums["losses"].items():
                scores = reply.scores[rows]
                for name, (loss, weight) in losses.items():
                    each = scores.losses.setdefault(name, np.full(len(scores.rows), np.nan))
                    each[own] = scores.rows[own] * (loss / weight if weight else np.nan)
    for name in ("sent", "evidence", "totals"):
        setattr(found[0], name, [sums[name] for sums in by_run])
    return found
