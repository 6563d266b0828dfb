"""What a machine has: its GPUs, found without PyTorch, and room in its memory for a network."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil

from clients.learners.registry import BUILT_IN, Factory, builder, family_of
from clients.protocol.errors import InputError
from clients.protocol.run import Run

DEVICES = Path("/dev")
GPU_NEEDS = (
    "It needs a CUDA build of PyTorch, as in the image site-cuda. That one needs NVIDIA's driver "
    "580 and a Turing card, or later ones."
)


def has_gpu_device() -> bool:
    """Whether this machine or container has an NVIDIA GPU that was not hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICES.glob("nvidia[0-9]*"))


def gpu_count() -> int:
    """Return the number of NVIDIA GPUs that this process may use."""
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    count = sum(line.startswith("GPU ") for line in listed.stdout.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(entry not in ("", "-1") for entry in visible.split(",")))
    return count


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
