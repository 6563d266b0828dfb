"""A network's weights under the module's own names, for plain PyTorch."""

import io

import safetensors.torch
import torch

from clients.learners.neural.learner import NetworkLearner
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError
from fedgen_flwr.model.saved import SavedModel


def to_state_dict(model: SavedModel, suffix: str) -> tuple[bytes, str]:
    """Return a file with the whole `state_dict`, frozen layers too, and how to use it."""
    card, learner = model.card, model.learner("cpu")
    if not isinstance(learner, NetworkLearner):
        raise InputError(f"model={card.training.model} is no network. Export it as model.onnx.")
    module, units = learner.module_of(model.parameters)
    state = {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
    if suffix == ".safetensors":
        content = safetensors.torch.save(state)
    else:
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = buffer.getvalue()

    inputs, scaling = "The module takes its inputs as they are.", card.task.scaling
    if card.schema.columns:
        inputs = "The module expects encoded columns. An ONNX export includes that encoding."
    elif scaling != Scaling():
        mean, deviation = _listed(scaling.mean), _listed(scaling.deviation)
        inputs = f"Subtract {mean} from its inputs, and divide by {deviation}."
    outputs = f"Its outputs are for the classes {', '.join(card.schema.classes)}."
    if not card.schema.classes:
        outputs = f"The prediction is {units.mean[0]:.9g} + {units.deviation[0]:.9g} × its output."
    if card.lacks_own_layers:
        outputs += " The layers that each client keeps are untrained in it."
    return content, f"{inputs} {outputs}"


def _listed(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:.9g}" for value in values)
