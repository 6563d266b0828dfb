"""Named tensors from a file that says nothing of how they were trained."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError, listing
from clients.protocol.model import Layout


def read_tensors(path: Path) -> Arrays:
    """Read safetensors, or a weights-only .pt file."""
    tensors = _tensors_in(path)
    if not tensors:
        raise InputError(f"{path} has no tensor. Save the module's state_dict in it.")
    return tensors


def _tensors_in(path: Path) -> Arrays:
    if path.suffix.lower() not in (".pt", ".pth"):
        try:
            return safetensors.numpy.load_file(path)
        except (SafetensorError, TypeError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Give a results folder, a "
                "safetensors file of float32 tensors, or a state_dict saved as .pt."
            ) from None
    if find_spec("torch") is None:
        raise InputError(f"{path} needs PyTorch here. Save it as safetensors instead.")
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # a foreign pickle can fail in any way
        raise InputError(
            f"{path} is not a plain state_dict, and FedGen runs no pickled code. Save "
            "it with torch.save(module.state_dict(), path)."
        ) from None


def flat(tensors: Arrays, layout: Layout, path: Path) -> Array:
    """Return a file's tensors as a flat model, [parameters], or refuse them if they do not fit."""
    if not layout.tensors:
        sizes = [tensor.size for tensor in tensors.values()]
        if sizes != [layout.size]:
            raise InputError(
                f"{path} has tensors of {listing(sizes)} values. This model takes one tensor of "
                f"{layout.size}."
            )
        return next(iter(tensors.values())).ravel()
    if extra := tensors.keys() - {name for wanted in layout.tensors for name in wanted.names}:
        raise InputError(
            f"{path} has the tensors {listing(sorted(extra), 4)}, which the model lacks. Save the "
            "state_dict of this very module."
        )
    pieces = []
    for wanted in layout.tensors:
        found = next((tensors[name] for name in wanted.names if name in tensors), None)
        # A scalar may have been stored as an array of one value.
        if found is None or not (found.shape == wanted.shape or found.size == wanted.size == 1):
            raise InputError(
                f"{path} has no tensor {wanted.names[0]!r} of shape {wanted.shape}. Save the "
                "state_dict of this very module."
            )
        pieces.append(found.ravel())
    return np.concatenate(pieces, dtype=np.float32)
