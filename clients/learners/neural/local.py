"""What a client minimises and how: the plug-in behind the key `local`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.protocol.errors import InputError
from clients.protocol.job import Job
from clients.protocol.model import Training
from clients.protocol.plugins import build, overrides
from clients.protocol.run import Plugin


class LocalRule:
    """The key `optimizer` on the cross-entropy or half the squared error. Override any method."""

    def begin(self, module: nn.Module, job: Job) -> None:
        """Take note of a job, whose first model the module now has. `self` lasts for that job."""

    def objective(self, module: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return what a batch minimises. Override it for a loss that needs more than outputs."""
        return self.loss(module(inputs).reshape(len(labels), -1).float(), labels)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of a batch: `outputs` is [rows, outputs], `labels` [rows]."""
        if labels.is_floating_point():
            return functional.mse_loss(outputs[:, 0], labels) / 2
        return functional.cross_entropy(outputs, labels)

    def penalty(self, parameters: list[Tensor], start: list[Tensor]) -> Tensor | float:
        """Return what to add to the loss, given the parameters now and at the round's start."""
        return 0.0

    def optimizer(self, groups: list[dict[str, Any]], training: Training) -> torch.optim.Optimizer:
        """Return a new optimizer for one round. The groups already carry their weight decay."""
        if training.optimizer != "sgd":
            kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
            return kind(groups, lr=training.lr, foreach=True)
        return torch.optim.SGD(groups, lr=training.lr, momentum=training.momentum, foreach=True)

    def step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Tensor]) -> None:
        """Take one step. `closure` computes the batch's gradients anew, and returns its loss.

        It may be called again at other parameters. Each call has the same dropout masks, and
        only the first moves the normalisation statistics.
        """
        closure()
        optimizer.step()


def local_rule(training: Training) -> LocalRule:
    """Return the rule that the key `local` names."""
    if not training.local:
        return LocalRule()
    rule = build(Plugin("local", training.local, training.options), LocalRule)
    if training.optimizer != "sgd" and overrides(rule, LocalRule, "optimizer"):
        raise InputError(f"local={training.local} has its own optimizer. Leave optimizer out.")
    return rule
