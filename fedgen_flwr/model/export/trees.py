"""A forest in plain ONNX operations, which take all its trees down one level at a time."""

import numpy as np
from onnx import TensorProto

from clients.learners.trees.forest import Feature, features_of, finished
from clients.learners.trees.layout import BITS, BY_SET, CUT, INPUT, LEAF, MISSING_LEFT, SET
from clients.protocol.arrays import Array
from clients.protocol.model import Task
from fedgen_flwr.model.export.graph import Graph


def forest_outputs(graph: Graph, x: str, forest: Array, task: Task) -> str:
    """Return [rows, outputs] for raw inputs, as `BoostedTrees.predict` does."""
    trees = finished(forest)
    count, outputs, _, width = trees.shape
    inputs, cuts = (trees[:, :, field].astype(np.int64).ravel() for field in (INPUT, CUT))
    features = features_of(task)
    x = graph("Concat", *(_feature(graph, x, feature) for feature in features), axis=1)
    limits = [(-np.inf, *feature.edges, np.inf) for feature in features]
    thresholds = np.array([limits[at][cut] for at, cut in zip(inputs, cuts.clip(0), strict=True)])
    missing_left = trees[:, :, MISSING_LEFT].ravel() > 0

    firsts = width * np.arange(count * outputs)
    rows = graph("Shape", x, end=1)
    node = graph("Expand", np.ones_like(firsts), graph("Concat", rows, [len(firsts)], axis=0))
    for _ in range(int(np.log2(width))):
        place = graph("Add", node, firsts)
        value = graph("GatherElements", x, graph("Gather", inputs, place), axis=1)
        is_gap = graph("And", graph("IsNaN", value), graph("Gather", missing_left, place))
        is_left = graph("Or", graph("Less", value, graph("Gather", thresholds, place)), is_gap)
        if task.categories:
            is_in_set = _is_in_set(
                graph, trees, place, value, graph("Gather", cuts == BY_SET, place)
            )
            is_left = graph("Or", is_left, is_in_set)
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


def _feature(graph: Graph, x: str, feature: Feature) -> str:
    """Return [rows, 1]: a number as it is, and for categories the number of the bin."""
    inputs = graph("Slice", x, [feature.start], [feature.start + (feature.categories or 1)], [1])
    if not feature.categories:
        return inputs
    return graph("MatMul", inputs, np.arange(1.0, feature.categories + 1)[:, None])


def _is_in_set(graph: Graph, trees: Array, place: str, value: str, by_set: str) -> str:
    """Mark where the node at `place` splits by a set, and that has the category `value`."""
    fields = trees[:, :, SET:].transpose(0, 1, 3, 2).astype(np.int64)
    counts = graph("And", by_set, graph("Not", graph("IsNaN", value)))
    category = graph("Cast", graph("Where", counts, value, 0.0), to=TensorProto.INT64)
    field = graph("Add", graph("Mul", place, fields.shape[3]), graph("Div", category, BITS))
    power = graph("Gather", 2 ** np.arange(BITS), graph("Mod", category, BITS))
    bit = graph("Mod", graph("Div", graph("Gather", fields.ravel(), field), power), 2)
    return graph("And", counts, graph("Equal", bit, 1))
