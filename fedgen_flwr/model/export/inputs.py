"""From raw columns to standardised inputs, as `clients/data` and `Standardise` do it."""

import numpy as np
from onnx import TensorProto

from clients.data.read.cells import MISSING, are_whole_numbers
from clients.data.read.missing_codes import named_values
from clients.data.read.quantities import as_number
from clients.protocol.data import Column
from fedgen_flwr.model.export import spellings
from fedgen_flwr.model.export.graph import Graph
from fedgen_flwr.results.cards import ModelCard


def raw_inputs(graph: Graph, card: ModelCard) -> str:
    """Declare the graph's inputs, and return them as [rows, inputs] in float64."""
    if card.schema.columns:
        named = named_values(card.data.missing, [column.name for column in card.schema.columns])
        merges_zeros, blocks = "merges 1 and 1.0" in card.data.quirks, []
        for column in card.schema.columns:
            codes = [
                value.text for value in named if value.column == column.name and value.is_missing
            ]
            blocks.append(_column(graph, column, codes, merges_zeros=merges_zeros))
        return graph("Concat", *blocks, axis=1)
    return graph(
        "Cast", graph.input("x", TensorProto.FLOAT, *card.task.shape), to=TensorProto.DOUBLE
    )


def standardised(graph: Graph, x: str, card: ModelCard) -> str:
    """Return raw inputs as most models take them, in float32."""
    scaled = graph("Div", graph("Sub", x, card.task.scaling.mean), card.task.scaling.deviation)
    return graph("Cast", graph("Where", graph("IsNaN", scaled), 0.0, scaled), to=TensorProto.FLOAT)


def _column(graph: Graph, column: Column, missing: list[str], *, merges_zeros: bool) -> str:
    """Return [rows, width], with NaN where the value is missing."""
    if column.kind == "category":
        merges_zeros |= are_whole_numbers(column.categories)
        cells = graph("Unsqueeze", graph.input(column.name, TensorProto.STRING), [1])
        hits = (
            graph(
                "RegexFullMatch",
                cells,
                pattern=spellings.of_category(word, merges_zeros=merges_zeros),
            )
            for word in column.categories
        )
        values = graph("Cast", graph("Concat", *hits, axis=1), to=TensorProto.DOUBLE)
        absent = graph("RegexFullMatch", cells, pattern=spellings.of_codes([*MISSING, *missing]))
    else:
        values = graph("Unsqueeze", graph.input(column.name, TensorProto.DOUBLE), [1])
        values = graph("Mul", values, np.nan) if column.kind == "empty" else values
        absent = graph("IsNaN", values)
        for number in (as_number(code, column.unit, column.date_form) for code in missing):
            if number is not None:
                absent = graph("Or", absent, graph("Equal", values, number))
    values = graph("Where", absent, np.nan, values)
    if column.marks_gaps:
        return graph("Concat", values, graph("Cast", absent, to=TensorProto.DOUBLE), axis=1)
    return values
