"""`fedgen bench resnet`. With only PyTorch and NumPy: python -m experiments.benchmarks.resnet"""

import json
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from clients.learners.allocator import claim_process
from clients.learners.neural import networks
from clients.learners.neural.learner import NetworkLearner, choose_device
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError, listing
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training
from experiments.benchmarks.timing import median_seconds

MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
MODELS = ("cnn", "resnet8", "resnet20", "resnet56")
TASK = Task(
    (32, 32, 3), 10, Scaling(tuple(255 * m for m in MEAN), tuple(255 * d for d in DEVIATION))
)
BATCH = 128


def _transform() -> Callable[[Array], Tensor]:
    """Return the usual crop, flip and scaling of one image: torchvision's, where it is there."""
    if find_spec("torchvision"):
        from torchvision import transforms

        steps = [
            transforms.ToPILImage(),
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, DEVIATION),
        ]
        composed: Callable[[Array], Tensor] = transforms.Compose(steps)
        return composed
    mean, deviation = (torch.tensor(values)[:, None, None] for values in (MEAN, DEVIATION))

    def by_hand(image: Array) -> Tensor:
        down, across, flip = torch.randint(18, (3,)).tolist()
        padded = functional.pad(torch.tensor(image).permute(2, 0, 1), (4, 4, 4, 4))
        crop = padded.narrow(1, down % 9, 32).narrow(2, across % 9, 32)
        return ((crop.flip(2) if flip % 2 else crop) / 255 - mean) / deviation

    return by_hand


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, shard: Shard) -> None:
        self._shard, self._transform = shard, _transform()

    def __len__(self) -> int:
        return len(self._shard.y)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._transform(self._shard.x[index]), int(self._shard.y[index])


@cache
def _shards(clients: int, steps: int) -> list[Shard]:
    rng, rows = np.random.default_rng(0), steps * BATCH
    images = rng.integers(0, 256, (clients, rows, 32, 32, 3), np.uint8)
    return [Shard(own, rng.integers(0, 10, rows)) for own in images]


@cache
def _network(model: str, device: str) -> torch.nn.Module:
    network: nn.Module = getattr(networks, model)(TASK)
    return network.to(device)


@cache
def _on_device(shard: Shard, device: str) -> tuple[Tensor, Tensor]:
    x = torch.tensor(shard.x, device=device).permute(0, 3, 1, 2).contiguous() / 255
    return x, torch.tensor(shard.y, device=device)


def _batches(shard: Shard, device: str, loader: bool) -> Iterable[tuple[Tensor, Tensor]]:
    if loader:
        return DataLoader(_Images(shard), BATCH, shuffle=True)
    x, y = _on_device(shard, device)
    return ((x[rows], y[rows]) for rows in torch.randperm(len(y), device=device).split(BATCH))


def _plain_round(model: str, device: str, clients: int, steps: int, loader: bool) -> None:
    """One client after another in float32: from a `loader`, or from tensors with no crops."""
    network = _network(model, device)
    start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    for shard in _shards(clients, steps):
        network.load_state_dict(start)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01, weight_decay=5e-4)
        for x, y in _batches(shard, device, loader):
            optimizer.zero_grad()
            functional.cross_entropy(network(x.to(device)), y.to(device)).backward()
            optimizer.step()
        for tensor in network.state_dict().values():
            tensor.cpu()


def benchmark(
    model: str = "resnet56", device: str = "auto", clients: int = 0, steps: int = 0, turns: int = 5
) -> dict[str, object]:
    """A round of ResNet clients at batch 128 against a plain PyTorch loop, on random images."""
    if model not in MODELS:
        raise InputError(f"model={model!r} is unknown. Give one of {listing(MODELS)}.")
    where = choose_device(device)
    clients, steps = (
        (clients or 8, steps or 24) if where.type == "cuda" else (clients or 2, steps or 2)
    )
    training = Training(
        model, batch_size=BATCH, lr=0.01, weight_decay=5e-4, augment=True, device=device
    )
    claim_process()
    learner = NetworkLearner(partial(getattr(networks, model), TASK), TASK, training)
    start = learner.initial(np.random.default_rng(0))
    jobs = [
        Job(start, shard, seed, steps * BATCH, lr=training.lr)
        for seed, shard in enumerate(_shards(clients, steps))
    ]
    if where.type == "cpu":
        torch.set_num_threads(1)
    # The plain loop has a process of its own, as the learner changes how this one allocates.
    spawn, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (threads,)) as apart:

        def plain(*, loader: bool) -> None:
            apart.submit(_plain_round, model, str(where), clients, steps, loader).result()

        rivals: dict[str, Callable[[], object]] = {
            "DataLoader": partial(plain, loader=True),
            "tensors on the device": partial(plain, loader=False),
            "FedGen": lambda: list(learner.train(jobs)),
        }
        seconds = median_seconds(rivals, turns)
    speeds = {name: clients * steps * BATCH / span for name, span in seconds.items()}
    return {
        "device": learner.device,
        "trainer": learner.trainer,
        "clients": clients,
        "baseline's transforms": "torchvision" if find_spec("torchvision") else "PyTorch",
        **{f"{name} images/s": speed for name, speed in speeds.items()},
        "speed-up": speeds["FedGen"] / speeds["DataLoader"],
        "speed-up over tensors on the device": speeds["FedGen"] / speeds["tensors on the device"],
        "warnings": " ".join(map(str, learner.take_notes())) or "none",
    }


if __name__ == "__main__":
    print(json.dumps(benchmark(), indent=2))
