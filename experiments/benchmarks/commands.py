"""`fedgen bench large` and `fedgen bench against`: whole commands, from imports to report."""

import resource
import shutil
import statistics
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
import psutil

from clients.protocol.errors import InputError, RunError

_MILLION = (
    "dataset=synthetic-regression model=linear solver=sgd n=20 schedule=epochs per-round=50 "
    "K=1000000 R=1000"
)
_NEW_HEAD = "dataset=cifar10 model=examples.new_head:Classifier K=4 n=500 R=2"
_COMPARED = {
    "SVM study": "dataset=mnist K=10,20,50 R=1,2,3,4,5,10,15 trials=100",
    "ResNet-8": "dataset=cifar10 model=resnet8 K=4 n=128 R=2",
    "R=50": "R=50",
}


class Cost(NamedTuple):
    """A command's seconds, the peak memory of all its processes, and its mean training risk."""

    wall: float
    cpu: float
    gigabytes: float
    risk: float


def cost_of(*words: str, python: str = sys.executable) -> Cost:
    """Time `fedgen run` with these words, in the installation that has this interpreter."""
    with TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = [python, "-P", "-m", "fedgen_flwr", "run", *words, f"output-dir={folder}"]
        began, cpu, peak = time.perf_counter(), _cpu_of_children(), 0
        with psutil.Popen(command, stdout=log, stderr=log) as process:
            while process.poll() is None:
                peak = max(peak, _memory_of(process))
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.25)
        wall, cpu = time.perf_counter() - began, _cpu_of_children() - cpu
        if process.returncode:
            log.seek(0)
            raise RunError(f"The benchmark's study failed: {log.read()[-500:]}")
        runs = pd.read_csv(next(Path(folder).glob("*/runs.csv")))
    return Cost(wall, cpu, peak / 1e9, runs["empirical_risk"].mean())


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of(leader: psutil.Process) -> int:
    """Add up a process and its descendants. On Linux, a page that they share counts once."""
    with suppress(psutil.Error):
        each = (one.memory_full_info() for one in (leader, *leader.children(recursive=True)))
        return sum(getattr(info, "pss", info.rss) for info in each)
    return 0


def large() -> dict[str, float]:
    """The time and memory of a million clients, and with timm, of CIFAR-10 at 224 pixels."""
    studies = {"a million clients": _MILLION}
    if find_spec("timm"):
        studies["a new head"] = _NEW_HEAD
    figures: dict[str, float] = {}
    for name, words in studies.items():
        cost = cost_of(*words.split())
        figures |= {f"{name}: wall s": cost.wall, f"{name}: peak GB": cost.gigabytes}
    return figures


def against(python: str, turns: int = 3) -> dict[str, float]:
    """Three commands here and in another installation of FedGen, in turns."""
    if not shutil.which(python):
        raise InputError(
            f"python={python!r} was not found. Give the other installation's interpreter."
        )
    figures: dict[str, float] = {}
    for name, command in _COMPARED.items():
        words = command.split()
        # The first turn decodes the data and compiles the loops, and does not count.
        _, *pairs = ((cost_of(*words), cost_of(*words, python=python)) for _ in range(1 + turns))
        figures |= {
            f"{name}: CPU s": statistics.median(ours.cpu for ours, _ in pairs),
            f"{name}: CPU time over theirs": statistics.median(a.cpu / b.cpu for a, b in pairs),
            f"{name}: wall time over theirs": statistics.median(a.wall / b.wall for a, b in pairs),
            f"{name}: difference in training risk": pairs[0][0].risk - pairs[0][1].risk,
        }
    return figures
