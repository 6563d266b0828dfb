"""A forest in plain ONNX operations, which take all its trees down one level at a time."""

import numpy as np
from onnx import TensorProto

from clients.learners.trees.forest import finished
from clients.learners.trees.layout import CUT, INPUT, LEAF, MISSING_LEFT
from clients.protocol.specs import Array, Task
from fedgen_flwr.model.export.graph import Graph


def forest_outputs(graph: Graph, x: str, forest: Array, task: Task) -> str:
    """Return [rows, outputs] for raw inputs, as `BoostedTrees.predict` does."""
    trees = finished(forest)
    count, outputs, _, width = trees.shape
    inputs, cuts = (trees[:, :, field].astype(np.int64).ravel() for field in (INPUT, CUT))
    limits = [(-np.inf, *edges, np.inf) for edges in task.edges]
    thresholds = np.array([limits[at][cut] for at, cut in zip(inputs, cuts, strict=True)])
    missing_left = trees[:, :, MISSING_LEFT].ravel() > 0

    firsts = width * np.arange(count * outputs)
    rows = graph("Shape", x, end=1)
    node = graph("Expand", np.ones_like(firsts), graph("Concat", rows, [len(firsts)], axis=0))
    for _ in range(int(np.log2(width))):
        place = graph("Add", node, firsts)
        value = graph("GatherElements", x, graph("Gather", inputs, place), axis=1)
        is_gap = graph("And", graph("IsNaN", value), graph("Gather", missing_left, place))
        is_left = graph("Or", graph("Less", value, graph("Gather", thresholds, place)), is_gap)
        is_right = graph("Cast", graph("Not", is_left), to=TensorProto.INT64)
        node = graph("Add", graph("Mul", node, 2), is_right)
    leaves = graph(
        "Gather", trees[:, :, LEAF].astype(float).ravel(), graph("Add", node, firsts - width)
    )
    sums = graph("ReduceSum", graph("Reshape", leaves, [-1, count, outputs]), [1], keepdims=0)
    if not task.classes:
        scaling = task.label_scaling
        return graph("Add", graph("Mul", sums, scaling.deviation), scaling.mean)
    return graph("Mul", sums, [0.0, 1.0]) if task.classes == 2 else sums
