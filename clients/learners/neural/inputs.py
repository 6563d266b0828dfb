"""From stored rows to a network's input, a whole batch at a time and on its device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Task

PADDING = 4
"""The width of the black border that an image is cropped out of, as in He et al. (2016)."""


def step_draws(job: Job, number: int) -> tuple[int, np.random.Generator]:
    """Return the seed of a step's dropout, and the generator of its crops."""
    rng = np.random.default_rng((job.seed, job.first_step + number))
    return int(rng.integers(1 << 62)), rng


def draw_moves(rng: np.random.Generator, rows: int) -> Array:
    """Return [rows, 3]: where each image's crop starts, down and across, and whether it flips."""
    return rng.integers(0, (2 * PADDING + 1, 2 * PADDING + 1, 2), (rows, 3))


def crop_and_flip(images: Tensor, moves: Tensor) -> Tensor:
    """Crop [rows, height, width, channels] out of a black border and flip, in one gather."""
    rows, height, width, _ = images.shape
    row, down, across = (torch.arange(n, device=images.device) for n in (rows, height, width))
    down = moves[:, :1] + down
    across = moves[:, 1:2] + torch.where(moves[:, 2:] == 1, width - 1 - across, across)
    padded = functional.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    return padded[row[:, None, None], down[:, :, None], across[:, None, :]]


class Inputs:
    """Scales rows. Images become [rows, channels, height, width], stored channels-last.

    Attributes:
        blank: Two stored rows of zeros, to try a module on.
    """

    def __init__(self, task: Task, device: torch.device) -> None:
        scaling = task.scaling.mean, task.scaling.deviation
        self._double = torch.tensor(scaling, dtype=torch.float64, device=device)
        self._single, self._integers = self._double.float(), task.integers
        self.blank = torch.zeros((2, *task.shape), device=device)

    def __call__(self, x: Tensor, moves: Tensor | None = None) -> Tensor:
        if self._integers:
            return x.long()
        if moves is not None:
            x = crop_and_flip(x, moves)
        mean, deviation = self._double if x.dtype == torch.float64 else self._single
        if x.is_floating_point():
            scaled = (x - mean).div_(deviation).float().nan_to_num_(0.0)
        else:
            scaled = x.float().sub_(mean).div_(deviation)
        return scaled.permute(0, 3, 1, 2) if x.ndim == 4 else scaled
