"""A module's frozen layers: keeping their statistics still, and leaving them out of a model."""

from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256

import torch
from torch import Tensor, nn


def freeze_statistics(module: nn.Module) -> None:
    """Keep the normalisation layers in every part that trains nothing in evaluation mode."""
    for _, norm in _frozen_norms(module):
        norm.eval()
        norm.train = partial(_stay, norm)  # type: ignore[method-assign]


def _stay(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm


def _frozen_norms(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if trains and not any(trains):
        layers = module.named_modules(prefix=prefix.rstrip("."))
        yield from (pair for pair in layers if getattr(pair[1], "running_mean", None) is not None)
        return
    for name, child in module.named_children():
        yield from _frozen_norms(child, f"{prefix}{name}.")


def frozen_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that do not train, and their layers' statistics."""
    found: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if not p.requires_grad}
    for name, norm in _frozen_norms(module):
        found |= dict(norm.named_buffers(name))
    return found


def made_alike(module_from: Callable[[int], nn.Module]) -> dict[str, Tensor]:
    """Return the frozen tensors that the modules from two seeds have in common."""
    first = frozen_tensors(module_from(0))
    second = frozen_tensors(module_from(1)) if first else {}
    return {name: tensor for name, tensor in first.items() if torch.equal(tensor, second[name])}


def digest(tensors: dict[str, Tensor]) -> str:
    """Return a hash by which a change of the omitted tensors is noticed; '' if there are none."""
    found = sha256()
    for tensor in tensors.values():
        found.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return found.hexdigest()[:16] if tensors else ""
