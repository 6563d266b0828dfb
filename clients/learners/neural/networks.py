"""The built-in networks. Images arrive as [rows, channels, height, width]."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from clients.protocol.errors import InputError
from clients.protocol.model import Task, Training


class _Block(nn.Module):
    """A residual block whose shortcut has no parameters: it subsamples, and pads with zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.padding else 1, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        if self.padding:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return Tensor.add_(residual, x).relu_()


def _image_shape(task: Task, least: int) -> tuple[int, ...]:
    if len(task.shape) != 3 or min(task.shape[:2]) < least:
        raise InputError(
            f"This network needs images of at least {least}x{least} pixels, and the rows have "
            f"shape {task.shape}. Use model=svm, or your own with model=module:factory."
        )
    return task.shape


def resnet(blocks: int, task: Task) -> nn.Module:
    """Return the CIFAR ResNet of He et al. (2016) with 6 * blocks + 2 layers."""
    channels = _image_shape(task, 5)[2]
    widths = [16] + [width for width in (16, 32, 64) for _ in range(blocks)]
    network = nn.Sequential(
        nn.Conv2d(channels, 16, 3, 1, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        *(_Block(*pair) for pair in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, task.classes or 1),
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return network


def cnn(task: Task) -> nn.Module:
    """Return the EMNIST network of Reddi et al. (2021), which Hu, Li and Liu follow."""
    height, width, channels = _image_shape(task, 6)
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(128, task.classes or 1),
    )


def mlp(task: Task, training: Training) -> nn.Module:
    """Return ReLU layers of the widths in the key `hidden`; 200-200 in McMahan et al. (2017)."""
    widths = [task.inputs, *map(int, training.hidden.split("-"))]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], task.classes or 1))


resnet8, resnet20, resnet56 = (partial(resnet, blocks) for blocks in (1, 3, 9))
