"""The network, the data and the loops. Nothing here knows of FedGen."""

from typing import TypeAlias

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

Loader: TypeAlias = DataLoader[tuple[Tensor, ...]]


class Net(nn.Module):
    """A small classifier of 8×8 digits."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(functional.relu(self.hidden(x / 16)))


def load_data(partition: int, partitions: int) -> tuple[Loader, Loader]:
    """Return one node's training rows and its test rows."""
    x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    own = order[partition::partitions]
    train, test = own.tensor_split([4 * len(own) // 5])
    shuffling = torch.Generator().manual_seed(partition)
    return (
        DataLoader(TensorDataset(x[train].float(), y[train]), 16, True, generator=shuffling),
        DataLoader(TensorDataset(x[test].float(), y[test]), 64),
    )


def train(net: Net, loader: Loader, lr: float) -> None:
    """Take two epochs of SGD."""
    optimizer = torch.optim.SGD(net.parameters(), lr)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            functional.cross_entropy(net(x), y).backward()
            optimizer.step()


@torch.no_grad()
def test(net: Net, loader: Loader) -> dict[str, int | float | list[int] | list[float]]:
    """Return the loss, the accuracy and the number of rows."""
    x, y = (torch.cat(part) for part in zip(*loader, strict=True))
    outputs = net(x)
    return {
        "eval_loss": functional.cross_entropy(outputs, y).item(),
        "eval_acc": int((outputs.argmax(1) == y).sum()) / len(y),
        "num-examples": len(y),
    }
