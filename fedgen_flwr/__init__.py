"""FedGen: measure and certify how well federated models generalize.

The names in `__all__`, and those in `fedgen_flwr.bounds`, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedgen_flwr.collisions import require_ours

require_ours("clients")
require_ours("strategies")

from clients.protocol import __version__  # noqa: E402 (only once `clients` is ours)

if TYPE_CHECKING:
    from clients.learners.base import Learner
    from clients.learners.family import Family
    from clients.learners.neural.local import LocalRule
    from clients.protocol.algorithm import Algorithm, Draw, Round, Update
    from clients.protocol.arrays import Array, Arrays
    from clients.protocol.errors import InputError, RunError
    from clients.protocol.fault import Fault
    from clients.protocol.job import Job, Shard
    from clients.protocol.metric import Metric
    from clients.protocol.model import Layout, Task, Training
    from clients.protocol.statistic import Reveals, Sample, Statistic
    from fedgen_flwr.api import resume, run
    from fedgen_flwr.flower.measured.app import measured
    from fedgen_flwr.flower.measured.client import measuring_mod, rows_to_score, rows_to_train
    from fedgen_flwr.flower.own_app import make_client_app, make_strategy
    from fedgen_flwr.study.results import Results, compare, load

# Imported on first use: a site imports this package for every message, and needs few of them.
_HOMES = {
    "clients.learners.base": ("Learner",),
    "clients.learners.family": ("Family",),
    "clients.learners.neural.local": ("LocalRule",),
    "clients.protocol.algorithm": ("Algorithm", "Draw", "Round", "Update"),
    "clients.protocol.errors": ("InputError", "RunError"),
    "clients.protocol.fault": ("Fault",),
    "clients.protocol.job": ("Job", "Shard"),
    "clients.protocol.metric": ("Metric",),
    "clients.protocol.arrays": ("Array", "Arrays"),
    "clients.protocol.model": ("Layout", "Task", "Training"),
    "clients.protocol.statistic": ("Reveals", "Sample", "Statistic"),
    "fedgen_flwr.api": ("resume", "run"),
    "fedgen_flwr.flower.own_app": ("make_client_app", "make_strategy"),
    "fedgen_flwr.flower.measured.app": ("measured",),
    "fedgen_flwr.flower.measured.client": ("measuring_mod", "rows_to_score", "rows_to_train"),
    "fedgen_flwr.study.results": ("Results", "compare", "load"),
}
__all__ = [
    "Algorithm", "Array", "Arrays", "Draw", "Family", "Fault", "InputError", "Job", "Layout",
    "Learner", "LocalRule", "Metric", "Results", "Reveals", "Round", "RunError", "Sample", "Shard",
    "Statistic", "Task", "Training", "Update", "__version__", "compare", "load", "make_client_app",
    "make_strategy", "measured", "measuring_mod", "resume", "rows_to_score", "rows_to_train", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "bounds":
        return importlib.import_module("fedgen_flwr.bounds")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'fedgen_flwr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "bounds"]
