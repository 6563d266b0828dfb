"""Refusing a network that is too large for the machine, before copies of it fill the memory."""

import sys
from contextlib import nullcontext

import psutil

from clients.learners.registry import BUILT_IN, Factory, builder, family_of
from clients.protocol.errors import InputError
from clients.protocol.run import Run

_BYTES_PER_TRAINED_VALUE = 64
"""A model is at once in the modules, in a job, and in float64 in a message and its reply."""
_BYTES_PER_FROZEN_VALUE = 12
_REMEDY = "Choose a smaller network, or a machine with more memory."


def require_room(run: Run, factory: Factory | None) -> None:
    """Build a run's module once and weigh it. A built-in one can be built without its values."""
    if family_of(model := run.training.model).is_light:
        return
    build = builder(run.task, run.training, factory)
    try:
        with sys.modules["torch"].device("meta") if model in BUILT_IN else nullcontext():
            module = build()
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
            raise
        raise InputError(f"model={model} does not fit in the memory. {_REMEDY}") from None
    if not ((torch := sys.modules.get("torch")) and isinstance(module, torch.nn.Module)):
        return
    needed = sum(
        tensor.numel()
        * (_BYTES_PER_TRAINED_VALUE if tensor.requires_grad else _BYTES_PER_FROZEN_VALUE)
        for tensor in module.parameters()
        if not torch.nn.parameter.is_lazy(tensor)
    )
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"Training model={model} takes about {needed / 1e9:,.0f} GB, and the machine has "
            f"{memory / 1e9:,.0f} GB. {_REMEDY}"
        )
