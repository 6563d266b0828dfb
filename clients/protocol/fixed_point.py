"""Numbers that can be masked: fixed point, modulo a power of two.

A number is a row of 64-bit words, the lowest first, in two's complement. Half of its bits lie
behind the point. One word would not do: the sums of a regression on prices pass 2³¹, and the
rounding would make a singular Hessian look regular.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from clients.protocol.arrays import Array

ROUND_WORDS = 2
SET_UP_WORDS = 4
"""The sums before the first round are in the columns' own units, and have their squares."""


def fits(values: Array, words: int, parties: int) -> bool:
    """Whether the total of so many parties' values like these is sure not to overflow."""
    return bool((np.abs(values) < 2.0 ** (32 * words - 2) / parties).all())


def encode(values: Array, words: int) -> Array:
    """Return [values, words] for values that fit."""
    rest = np.rint(np.abs(values) * 2.0 ** (32 * words))
    numbers = np.empty((len(values), words), np.uint64)
    for word in reversed(range(words)):  # scaling by a power of two is exact
        part = np.floor(rest / 2.0 ** (64 * word))
        numbers[:, word] = part
        rest -= part * 2.0 ** (64 * word)
    return np.where(values[:, None] < 0, negative(numbers), numbers)


def decode(numbers: Array) -> Array:
    """Undo `encode`."""
    is_negative, words = numbers[:, -1] >= 1 << 63, numbers.shape[1]
    sizes = np.where(is_negative[:, None], negative(numbers), numbers).astype(np.float64)
    values = sizes @ 2.0 ** (64 * np.arange(words) - 32 * words)
    return np.where(is_negative, -values, values)


def add(first: Array, second: Array, carry: bool | Array = False) -> Array:
    """Add numbers, and drop what is carried out of the highest word."""
    total = first + second
    for word in range(total.shape[1]):
        wrapped = total[:, word] < first[:, word]
        total[:, word] += carry
        carry = wrapped | (carry & (total[:, word] == 0))
    return total


def negative(numbers: Array) -> Array:
    """Return what adds up with these numbers to zero."""
    return add(~numbers, np.zeros_like(numbers), carry=True)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Change each leaf of nested tuples and dicts, in an order that all parties share."""
    if isinstance(tree, dict):
        return {key: map_leaves(tree[key], change) for key in sorted(tree)}
    if isinstance(tree, tuple):
        return tuple(map_leaves(branch, change) for branch in tree)
    return change(tree)
