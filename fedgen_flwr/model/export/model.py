"""From standardised inputs to predictions. PyTorch's own converter takes a network."""

import logging
import math
import warnings

import numpy as np
import onnx
from onnx import TensorProto

from clients.learners.base import Learner
from clients.learners.encoders import FourierFeatures, MixedFeatures
from clients.learners.trees.learner import BoostedTrees
from clients.protocol.errors import InputError, listing
from fedgen_flwr.model.export.graph import OPSET, Graph
from fedgen_flwr.model.export.inputs import raw_inputs, standardised
from fedgen_flwr.model.export.trees import forest_outputs
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.results.cards import ModelCard

_BLOCK_ROWS = 256


def to_onnx(model: SavedModel) -> onnx.ModelProto:
    """Return a model that takes each raw column as an input of its name."""
    card, graph = model.card, Graph()
    learner = model.learner("cpu")
    x = raw_inputs(graph, card)
    if isinstance(learner, BoostedTrees):
        scores = forest_outputs(graph, x, learner.trees(model.parameters), card.task)
    else:
        convert = _affine if card.family.is_affine else _network
        scores = convert(graph, standardised(graph, x, card), model, learner)
    if classes := card.schema.classes:
        label = graph(
            "Gather", np.array(classes, object), graph("ArgMax", scores, axis=1, keepdims=0)
        )
        graph.output("output_label", label, TensorProto.STRING)
        listed = graph("Gather", scores, card.listed_order, axis=1)
        graph.output("output_scores", listed, TensorProto.DOUBLE, len(classes))
        if learner.gives_log_odds:
            probabilities = graph("Softmax", listed, axis=1)
            graph.output("output_probability", probabilities, TensorProto.DOUBLE, len(classes))
    else:
        graph.output("output_value", graph("Squeeze", scores, [1]), TensorProto.DOUBLE)
    if card.threshold is not None:
        flagged = graph("GreaterOrEqual", graph("MatMul", scores, [-1.0, 1.0]), card.threshold)
        graph.output("output_flagged", flagged, TensorProto.BOOL)
    return graph.model(_description(card, graph.outputs))


def _affine(graph: Graph, x: str, model: SavedModel, learner: Learner) -> str:
    """Find the weights from what the learner predicts for the origin and the unit vectors."""
    x, shape = graph("Flatten", x), model.card.task.shape
    if isinstance(learner.encoder, FourierFeatures):
        x, width = _features(graph, x, model.card.task.inputs, learner.encoder)
        shape = (width,)
    elif learner.encoder:
        raise InputError("The learner has an encoder of its own, which FedGen cannot convert.")
    width = math.prod(shape)
    blocks = (
        np.eye(min(_BLOCK_ROWS, width + 1 - first), width, first - 1, np.float32).reshape(
            -1, *shape
        )
        for first in range(0, width + 1, _BLOCK_ROWS)
    )
    outputs = np.vstack(
        [learner.predict(model.parameters[None], rows)[0] for rows in blocks], dtype=float
    )
    products = graph("MatMul", graph("Cast", x, to=TensorProto.DOUBLE), outputs[1:] - outputs[0])
    return graph("Add", products, outputs[0])


def _features(graph: Graph, x: str, inputs: int, encoder: FourierFeatures) -> tuple[str, int]:
    directions, phases = encoder.waves(inputs)
    turned = graph(
        "MatMul", graph("Cast", x, to=TensorProto.DOUBLE), directions * np.sqrt(2 * encoder.gamma)
    )
    angles = graph("Cast", graph("Add", turned, phases), to=TensorProto.FLOAT)
    features = graph("Mul", graph("Cos", angles), np.float32(np.sqrt(2 / encoder.count)))
    if not isinstance(encoder, MixedFeatures):
        return features, encoder.count
    clipped = graph("Clip", x, np.float32(-encoder.CLIP), np.float32(encoder.CLIP))
    both = graph("Concat", features, graph("Mul", clipped, encoder.linear_factor), axis=1)
    return graph("Mul", both, encoder.FACTOR), encoder.count + inputs


def _network(graph: Graph, x: str, model: SavedModel, learner: Learner) -> str:
    if not hasattr(learner, "module_of"):
        raise InputError(
            f"model={model.card.training.model!r} is a Learner of your own, which FedGen cannot "
            "convert. Export its parameters from `Results.model()` with your own code."
        )
    import torch

    (module, units), task = learner.module_of(model.parameters), model.card.task
    example = torch.zeros((2, *task.shape))
    if task.integers:
        x, example = graph("Cast", x, to=TensorProto.INT64), example.long()
    elif len(task.shape) == 3:
        x, example = graph("Transpose", x, perm=[0, 3, 1, 2]), example.permute(0, 3, 1, 2)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.to(memory_format=torch.contiguous_format),
                (example.contiguous(),),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"PyTorch cannot export model={model.card.training.model!r} "
            f"({str(error.__cause__ or error).partition(chr(10))[0]}). Change that operation."
        ) from None
    assert program
    outputs = graph("Reshape", graph.include(program.model_proto, x), [-1, task.classes or 1])
    outputs = graph("Cast", outputs, to=TensorProto.DOUBLE)
    return graph("Add", graph("Mul", outputs, units.deviation), units.mean)


def _description(card: ModelCard, outputs: list[str]) -> str:
    units = {"": "", "date": " (days since 1970)"}
    kinds = {
        "Inputs of float64, with NaN where missing": [
            c.name + units.get(c.unit, f" ({c.unit})")
            for c in card.schema.columns
            if not c.categories
        ],
        "Inputs of text": [column.name for column in card.schema.columns if column.categories],
        "Input of float32, unscaled": [] if card.schema.columns else [f"x {[*card.task.shape]}"],
        "Outputs": outputs,
        "Classes": [card.schema.classes[at] for at in card.listed_order],
        "Flagged is": card.schema.classes[1:] if card.threshold is not None else (),
    }
    if privacy := card.privacy:
        kinds["Differential privacy"] = [f"epsilon {privacy.epsilon}", f"delta {privacy.delta}"]
        if not privacy.covers_the_file:
            kinds["Not covered by epsilon"] = ["the scaling", "the categories"]
    return " ".join(f"{kind}: {listing(names, 100)}." for kind, names in kinds.items() if names)
