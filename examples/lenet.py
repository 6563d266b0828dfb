"""The small CNN of NIID-Bench, for the recipe `niid-bench`: model=examples.lenet:lenet"""

from torch import nn

from fedgen_flwr import Task


def lenet(task: Task) -> nn.Module:
    """Two 5×5 convolutions of 6 and 16 channels and three linear layers, for 28×28 images."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, task.classes),
    )
