"""The server's side of secure sums: adding masked replies, of which it can read only the total.

`clients/protection/masks.py` is a party's side.
"""

import math
import secrets
from collections.abc import Sequence
from functools import reduce

from clients.protocol import fixed_point
from clients.protocol.arrays import Array
from clients.protocol.errors import RunError
from clients.protocol.messages import MaskedReply, Shape, Sums


def new_identifier() -> str:
    """Return what no exchange has had before, also in a study that is resumed."""
    return secrets.token_hex(16)


def total(replies: Sequence[object]) -> Sequence[Sums]:
    """Return the parties' total of `Reply.sums`."""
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
        size = math.prod(shape.sizes)
        start += size
        return values[start - size : start].reshape(shape.sizes)

    return fixed_point.map_leaves(masked[0].outline, next_array)
