"""Noticing a GPU that a site was given, whether PyTorch can use it or not."""

import os
from pathlib import Path

DEVICES = Path("/dev")
GPU_NEEDS = (
    "It needs a CUDA build of PyTorch, as in the image site-cuda. That one needs NVIDIA's driver "
    "580 and a Turing card, or later ones."
)


def has_gpu_device() -> bool:
    """Whether this machine or container has an NVIDIA GPU that was not hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICES.glob("nvidia[0-9]*"))
