"""The compiled loops of boosted trees. `layout.py` describes the arrays."""

import numba
import numpy as np

from clients.learners.trees.layout import CUT, GAIN, INPUT, LEAF, MISSING, MISSING_LEFT
from clients.protocol.specs import Array

_compile = numba.njit(cache=True, nogil=True, error_model="numpy")
_helper = numba.njit(forceinline=True, error_model="numpy")


@_helper
def _node_of(tree: Array, bins: Array, row: int, levels: int) -> int:
    """Return which of a level's nodes a row reaches, counted from 0."""
    node = 1
    for _ in range(levels):
        value = bins[row, int(tree[INPUT, node])]
        is_left = (value < tree[CUT, node]) | ((value == MISSING) & (tree[MISSING_LEFT, node] > 0))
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


@_compile
def split_node(
    sums: Array, inputs: Array, starts: Array, penalty: float, fewest: float, node: Array
) -> Array:
    """Enter the best split of a histogram [bins, 3] in a node's fields.

    Returns the sums [2, 3] of its left and right child. Without a split, the right has them all.
    """
    total = sums[: starts[1]].sum(axis=0)
    whole, best, left = total[0] ** 2 / (total[1] + penalty), 1e-9, np.zeros(3)
    for at in range(len(inputs) if total[2] >= 2 * fewest else 0):
        first, gaps = starts[at], sums[starts[at + 1] - 1]
        gradient = curvature = rows = 0.0
        for cut in range(1, starts[at + 1] - first):
            if sums[first + cut - 1, 2] == 0:
                continue
            gradient += sums[first + cut - 1, 0]
            curvature += sums[first + cut - 1, 1]
            rows += sums[first + cut - 1, 2]
            for with_gaps in range(2 if gaps[2] else 1):
                g, h = gradient + with_gaps * gaps[0], curvature + with_gaps * gaps[1]
                n = rows + with_gaps * gaps[2]
                if n < fewest or total[2] - n < fewest:
                    continue
                gain = g**2 / (h + penalty) + (total[0] - g) ** 2 / (total[1] - h + penalty) - whole
                if gain > best:
                    best, left[0], left[1], left[2] = gain, g, h, n
                    node[INPUT], node[CUT], node[GAIN] = inputs[at], cut, gain
                    # Where no value was missing, a missing one goes with the larger child.
                    node[MISSING_LEFT] = with_gaps if gaps[2] else 2 * n > total[2]
    return np.stack((left, total - left))


@_compile
def split_level(
    sums: Array, inputs: Array, starts: Array, penalty: float, fewest: float, nodes: Array
) -> Array:
    """Split `nodes` [outputs, fields, nodes], and return their children's sums, in their order."""
    children = np.zeros((len(sums), 2 * sums.shape[1], 3))
    for output in range(len(sums)):
        for at in range(sums.shape[1]):
            found = split_node(
                sums[output, at], inputs, starts, penalty, fewest, nodes[output, :, at]
            )
            children[output, 2 * at : 2 * at + 2] = found
    return children
