"""Making copies of a module. This holds no learner, so that a trainer that holds it is no cycle."""

from collections.abc import Callable

import torch
from torch import nn

from clients.learners.neural import frozen
from clients.learners.neural.replica import Replica
from clients.protocol.model import Task, Training


class Replicas:
    """Call it for a new replica.

    Attributes:
        digest: Of the frozen tensors that are in no flat model.
        omits_trained_values: Whether some of those are more than a constant.
    """

    def __init__(
        self, build: Callable[[], nn.Module], task: Task, training: Training, device: torch.device
    ) -> None:
        self._build, self._task, self._training, self._device = build, task, training, device
        omitted = {}
        if training.omits_frozen_layers and frozen.frozen_tensors(first := self._module(0)):
            omitted = frozen.made_alike(first, self._module(1))
        self._omitted, self.digest = frozenset(omitted), frozen.digest(omitted)
        self.omits_trained_values = any(t.min() < t.max() for t in omitted.values() if t.numel())

    def __call__(self, seed: int = 0, device: torch.device | None = None) -> Replica:
        place = device or self._device
        return Replica(self._module(seed), self._task, self._training, place, self._omitted)

    def _module(self, seed: int) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        module = self._build()
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            # Lazy layers take their sizes from the first rows that they see.
            kind = torch.long if self._task.integers else None
            blank = torch.zeros((2, *self._task.shape), dtype=kind)
            with torch.no_grad():
                module.eval()(blank.permute(0, 3, 1, 2).contiguous() if blank.ndim == 4 else blank)
        return module
