"""The compiled loops of boosted trees. `layout.py` describes the arrays."""

import numba
import numpy as np

from clients.learners.compiling import compiled
from clients.learners.trees.layout import (
    BITS,
    BY_SET,
    CUT,
    GAIN,
    INPUT,
    LEAF,
    MISSING,
    MISSING_LEFT,
    SET,
)
from clients.protocol.arrays import Array

_SMOOTHING = 10.0
"""Added to each curvature when categories are ordered, so that rare ones lie in the middle."""
_compile = compiled()
_helper = numba.njit(forceinline=True, error_model="numpy")


@_helper
def _node_of(tree: Array, bins: Array, row: int, levels: int) -> int:
    """Return which of a level's nodes a row reaches, counted from 0."""
    node = 1
    for _ in range(levels):
        value = bins[row, int(tree[INPUT, node])]
        is_left = (value < tree[CUT, node]) | ((value == MISSING) & (tree[MISSING_LEFT, node] > 0))
        if tree[CUT, node] == BY_SET and value != MISSING:
            is_left = (int(tree[SET + value // BITS, node]) >> (value % BITS)) & 1 == 1
        node = 2 * node + 1 - is_left
    return node - (1 << levels)


@_compile
def add_trees(trees: Array, bins: Array, sums: Array) -> None:
    """Add the leaves of trees [trees, outputs, ...] to `sums` [rows, outputs]."""
    depth = int(np.log2(trees.shape[3]))
    for number in range(len(trees)):
        for output in range(trees.shape[1]):
            tree = trees[number, output]
            for row in range(len(bins)):
                sums[row, output] += tree[LEAF, _node_of(tree, bins, row, depth)]


@_compile
def add_rows(
    tree: Array, level: int, inputs: Array, starts: Array, bins: Array, terms: Array, sums: Array
) -> None:
    """Add each row to the histograms [outputs, nodes, bins, 3] of one level of a tree.

    The bins of `inputs[at]` begin at `starts[at]`. `terms` is [outputs, rows, 3].
    """
    for output in range(len(tree)):
        for row in range(len(bins)):
            own = sums[output, _node_of(tree[output], bins, row, level)]
            gradient, curvature, count = terms[output, row]
            for at in range(len(inputs)):
                place = min(starts[at] + bins[row, inputs[at]], starts[at + 1] - 1)
                own[place, 0] += gradient
                own[place, 1] += curvature
                own[place, 2] += count


@_helper
def _order_of_bins(sums: Array, is_set: bool) -> Array:
    """Return the bins [bins, 3] that have rows, so that the best split is a cut of that order.

    Categories go by the step that each would take alone (Fisher 1958), as in LightGBM.
    """
    filled = np.flatnonzero(sums[:, 2])
    if not is_set:
        return filled
    steps = sums[filled, 0] / (sums[filled, 1] + _SMOOTHING)
    return filled[np.argsort(steps, kind="mergesort")]


@_compile
def split_node(
    sums: Array,
    inputs: Array,
    starts: Array,
    are_sets: Array,
    penalty: float,
    fewest: float,
    node: Array,
) -> Array:
    """Enter the best split of a histogram [bins, 3] in a node's fields.

    Returns the sums [2, 3] of its left and right child. Without a split, the right has them all.
    """
    total = sums[: starts[1]].sum(axis=0)
    whole, best, left = total[0] ** 2 / (total[1] + penalty), 1e-9, np.zeros(3)
    for at in range(len(inputs) if total[2] >= 2 * fewest else 0):
        own, gaps = sums[starts[at] : starts[at + 1] - 1], sums[starts[at + 1] - 1]
        order, best_place = _order_of_bins(own, are_sets[at]), -1
        gradient = curvature = rows = 0.0
        for place, last in enumerate(order):
            gradient += own[last, 0]
            curvature += own[last, 1]
            rows += own[last, 2]
            for with_gaps in range(2 if gaps[2] else 1):
                g, h = gradient + with_gaps * gaps[0], curvature + with_gaps * gaps[1]
                n = rows + with_gaps * gaps[2]
                if n < fewest or total[2] - n < fewest:
                    continue
                gain = g**2 / (h + penalty) + (total[0] - g) ** 2 / (total[1] - h + penalty) - whole
                if gain > best:
                    best, best_place, left[0], left[1], left[2] = gain, place, g, h, n
                    node[INPUT], node[CUT], node[GAIN] = inputs[at], last + 1, gain
                    # Where no value was missing, a missing one goes with the larger child.
                    node[MISSING_LEFT] = with_gaps if gaps[2] else 2 * n > total[2]
        if best_place >= 0:
            node[SET:] = 0
        if best_place >= 0 and are_sets[at]:
            goes_left = (own[:, 2] == 0) & (2 * left[2] > total[2])  # and so does a new category
            goes_left[order[: best_place + 1]] = True
            _enter_set(goes_left, node)
    return np.stack((left, total - left))


@_helper
def _enter_set(goes_left: Array, node: Array) -> None:
    node[CUT] = BY_SET
    for category in np.flatnonzero(goes_left):
        node[SET + category // BITS] += 1 << (category % BITS)


@_compile
def split_level(
    sums: Array,
    inputs: Array,
    starts: Array,
    are_sets: Array,
    penalty: float,
    fewest: float,
    nodes: Array,
) -> Array:
    """Split `nodes` [outputs, fields, nodes], and return their children's sums, in their order."""
    children = np.zeros((len(sums), 2 * sums.shape[1], 3))
    for output in range(len(sums)):
        for at in range(sums.shape[1]):
            found = split_node(
                sums[output, at], inputs, starts, are_sets, penalty, fewest, nodes[output, :, at]
            )
            children[output, 2 * at : 2 * at + 2] = found
    return children
