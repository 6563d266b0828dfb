"""The networks that the benchmarks train, and a plain loop. They need only PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

LR = 0.05


@dataclass(frozen=True)
class Case:
    """A study under `schedule=epochs`. A tenth as many rows are held out as are trained on."""

    network: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    K: int
    n: int
    per_round: int
    batch: int
    trials: int
    R: int = 20


class Residual(nn.Module):
    """A small module that is no plain stack: 13-32-2, with a normalised residual block."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(13, 32), nn.Linear(32, 32), nn.Linear(32, 2)
        self.norm = nn.LayerNorm(32)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x).relu()
        outputs: Tensor = self.last(x + self.inner(self.norm(x)).tanh())
        return outputs


def tiny() -> nn.Module:
    """Return the network 13-32-2."""
    return nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 2))


def mcmahan() -> nn.Module:
    """Return the network 784-200-200-10 of McMahan et al. (2017)."""
    hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))


def plain_rounds(case: Case, x: Tensor, y: Tensor) -> nn.Module:
    """Federated averaging over tensors, with no DataLoader."""
    network, rng = case.network(), np.random.default_rng(0)
    parameters = list(network.parameters())
    optimizer = torch.optim.SGD(parameters, lr=LR)
    model = [tensor.detach().clone() for tensor in parameters]
    for _ in range(case.R):
        total = [torch.zeros_like(tensor) for tensor in model]
        for client in rng.choice(case.K, case.per_round, replace=False):
            for tensor, value in zip(parameters, model, strict=True):
                tensor.data.copy_(value)
            for rows in (client * case.n + torch.randperm(case.n)).split(case.batch):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
                optimizer.step()
            for running, trained in zip(total, parameters, strict=True):
                running.add_(trained.data)
        model = [running / case.per_round for running in total]
    return network
