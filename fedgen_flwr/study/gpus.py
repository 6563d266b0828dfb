"""Counting GPUs without PyTorch, which the server does not have."""

import os
import subprocess
from collections.abc import Sequence

from clients.protocol.errors import Note, warning
from fedgen_flwr.config.keys import Config


def gpu_count() -> int:
    """Return the number of NVIDIA GPUs that this process may use."""
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    count = sum(line.startswith("GPU ") for line in listed.stdout.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(entry not in ("", "-1") for entry in visible.split(",")))
    return count


def idle_gpu_warning(configs: Sequence[Config]) -> list[Note]:
    """Return a warning, for a study that trains on the CPU, if this machine has a GPU for it."""
    if not (any(config.may_use_gpu for config in configs) and (count := gpu_count())):
        return []
    config = f"num-supernodes={count} client-resources-num-gpus=1"
    advice = f'and under `flwr run` add --federation-config "{config}"'
    return [warning(f"{count} GPU(s) stand unused. Check that PyTorch is a CUDA build, {advice}.")]
