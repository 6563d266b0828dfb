"""The model that runs start from, and what is known of the rows that it has seen."""

import math
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from clients.protocol.errors import InputError, listing
from clients.protocol.messages import ModelInfo
from clients.protocol.terms import Array
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.fingerprints import require_same_code
from fedgen_flwr.results.models import SavedModel, has_card, open_model


@dataclass(frozen=True)
class PlainWeights:
    """Named tensors from a file that says nothing of how they were trained."""

    name: str
    tensors: dict[str, Array]

    def flat(self, info: ModelInfo) -> Array:
        """Return them as a flat model, [parameters], or refuse them if they do not fit."""
        if not info.tensors:
            sizes = [tensor.size for tensor in self.tensors.values()]
            if sizes != [info.layout.size]:
                raise InputError(
                    f"init={self.name!r} has tensors of {listing(sizes)} values. This model "
                    f"takes one tensor of {info.layout.size}."
                )
            return next(iter(self.tensors.values())).ravel()
        if extra := self.tensors.keys() - {name for t in info.tensors for name in t.names}:
            raise InputError(
                f"init={self.name!r} has the tensors {listing(sorted(extra), 4)}, which the model "
                "lacks. Save the state_dict of this very module."
            )
        pieces = []
        for wanted in info.tensors:
            found = next((self.tensors[n] for n in wanted.names if n in self.tensors), None)
            if (
                found is None
                or found.size != math.prod(wanted.shape)
                or (found.shape != wanted.shape and found.size > 1)
            ):
                raise InputError(
                    f"init={self.name!r} has no tensor {wanted.names[0]!r} of shape "
                    f"{wanted.shape}. Save the state_dict of this very module."
                )
            pieces.append(found.ravel())
        return np.concatenate(pieces, dtype=np.float32)


def open_first_model(config: Config) -> SavedModel | PlainWeights | None:
    """Return what the key `init` names, or None if the seed makes the first model."""
    if config.init in ("auto", "zeros", "sphere"):
        return None
    path = Path(config.init).expanduser()
    if path.is_file() and not has_card(path):
        return PlainWeights(config.init, _read_tensors(path))
    model = open_model(config.init, config.output_dir)
    if not config.accept_edits:
        require_same_code(model.card.code, "accept-edits=true")
    return model


def digest(model: SavedModel | PlainWeights) -> str:
    """Return a fingerprint of a first model's numbers."""
    arrays = {"": model.parameters} if isinstance(model, SavedModel) else model.tensors
    return sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).hexdigest()[:16]


def _read_tensors(path: Path) -> dict[str, Array]:
    if path.suffix.lower() not in (".pt", ".pth"):
        try:
            return safetensors.numpy.load_file(path)
        except (SafetensorError, TypeError) as error:
            raise InputError(
                f"init={str(path)!r} cannot be read ({error}). Give a results folder, a "
                "safetensors file of float32 tensors, or a state_dict saved as .pt."
            ) from None
    if find_spec("torch") is None:
        raise InputError(f"init={str(path)!r} needs PyTorch here. Save it as safetensors instead.")
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # a foreign pickle can fail in any way
        raise InputError(
            f"init={str(path)!r} is not a plain state_dict, and FedGen runs no pickled code. Save "
            "it with torch.save(module.state_dict(), path)."
        ) from None
