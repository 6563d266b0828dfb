"""An ONNX graph that is written one operation at a time."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 20
"""The first with regular expressions."""
_IR_VERSION = 10


class Graph:
    """Values are known by their names. Any other argument of an operation becomes a constant."""

    def __init__(self) -> None:
        self._graph, self._numbers = onnx.GraphProto(name="fedgen"), count()
        self.outputs: list[str] = []

    def input(self, name: str, kind: int, *shape: int) -> str:
        """Declare an input of this shape for each row."""
        self._graph.input.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def output(self, name: str, value: str, kind: int, *shape: int) -> None:
        """Declare a value to be an output."""
        self.outputs.append(name)
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))

    def __call__(self, operation: str, *arguments: Any, **attributes: Any) -> str:
        """Add an operation, and return its result."""
        names = [a if isinstance(a, str) else self._constant(a) for a in arguments]
        result = self._new_name()
        self._graph.node.append(helper.make_node(operation, names, [result], **attributes))
        return result

    def include(self, model: onnx.ModelProto, argument: str) -> str:
        """Add another model of one input and one output, and return its result."""
        other = onnx.compose.add_prefix_graph(model.graph, "network/")
        self._graph.node.append(helper.make_node("Identity", [argument], [other.input[0].name]))
        self._graph.node.extend(other.node)
        self._graph.initializer.extend(other.initializer)
        return str(other.output[0].name)

    def model(self, description: str) -> onnx.ModelProto:
        """Return the whole, checked."""
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="fedgen",
            doc_string=description,
        )
        onnx.checker.check_model(model, full_check=True)
        return model

    def _constant(self, value: Any) -> str:
        name = self._new_name()
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _new_name(self) -> str:
        return f"Step {next(self._numbers)}"  # a column's name has no capitals
