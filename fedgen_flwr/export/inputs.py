"""From raw columns to standardised inputs, as `clients/data` and `Standardise` do it."""

import re
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from clients.data.cells import MISSING
from clients.data.sheets import fold
from clients.protocol.specs import Column, split_names
from fedgen_flwr.export.graph import Graph
from fedgen_flwr.results.cards import ModelCard


def standardised(graph: Graph, card: ModelCard) -> str:
    """Declare the graph's inputs, and return them as the model takes them, in float32."""
    if card.schema.columns:
        pairs = [pair.partition("=") for pair in split_names(card.data.missing)]
        blocks = [
            _column(graph, column, [v.strip() for name, _, v in pairs if fold(name) == column.name])
            for column in card.schema.columns
        ]
        x = graph("Concat", *blocks, axis=1)
    else:
        x = graph(
            "Cast", graph.input("x", TensorProto.FLOAT, *card.task.shape), to=TensorProto.DOUBLE
        )
    scaled = graph("Div", graph("Sub", x, card.task.scaling.mean), card.task.scaling.deviation)
    return graph("Cast", graph("Where", graph("IsNaN", scaled), 0.0, scaled), to=TensorProto.FLOAT)


def _column(graph: Graph, column: Column, missing: list[str]) -> str:
    """Return [rows, width], with NaN where the value is missing."""
    if column.kind == "category":
        cells = graph("Unsqueeze", graph.input(column.name, TensorProto.STRING), [1])
        hits = graph(
            "Concat", *(_is_any(graph, cells, [word]) for word in column.categories), axis=1
        )
        absent = _is_any(graph, cells, [*MISSING, *missing])
        return graph("Where", absent, np.nan, graph("Cast", hits, to=TensorProto.DOUBLE))
    values = graph("Unsqueeze", graph.input(column.name, TensorProto.DOUBLE), [1])
    for value in (value for value in missing if re.fullmatch(r"-?\d+(\.\d+)?", value)):
        values = graph("Where", graph("Equal", values, float(value)), np.nan, values)
    return graph("Mul", values, np.nan) if column.kind == "empty" else values


def _is_any(graph: Graph, cells: str, words: Iterable[str]) -> str:
    """Compare texts whatever their case and the space around them; 1 and 1.0 are one word."""
    forms = (re.escape(w) + ("([.,]00?)?" if re.fullmatch(r"-?\d+", w) else "") for w in words)
    return graph("RegexFullMatch", cells, pattern=rf"(?i)\s*({'|'.join(forms)})\s*")
