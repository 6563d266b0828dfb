"""From the key `model` to a learner."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

from clients.learners.base import Learner
from clients.learners.encoders import Encoder, Standardise
from clients.protocol.errors import InputError
from clients.protocol.plugins import arguments_for, load_factory
from clients.protocol.specs import Task, Training

NETWORKS = ("cnn", "resnet8", "resnet20", "resnet56")
BUILT_IN = {
    "svm": "clients.learners.svm:SVM",
    "linear": "clients.learners.linear:LinearRegression",
    **{name: f"clients.learners.neural.networks:{name}" for name in NETWORKS},
}
Factory = Callable[..., Any]
"""Takes nothing, a `Task`, or a `Task` and a `Training`; returns a `Learner` or an `nn.Module`."""


@lru_cache(maxsize=32)
def make_learner(task: Task, training: Training, factory: Factory | None = None) -> Learner:
    """Return the learner that `factory` makes, or else the one that `training.model` names."""
    if factory is None:
        if training.model in NETWORKS and find_spec("torch") is None:
            raise InputError(
                f"model={training.model!r} needs PyTorch. In FedGen's folder, run: pip install "
                "'.[torch]'"
            )
        factory = load_factory("model", BUILT_IN.get(training.model, training.model))

    parameters = inspect.signature(factory).parameters.values()
    wanted = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    if wanted > 2:
        raise InputError(
            f"model={training.model!r} takes {wanted} arguments. Name a function that takes "
            "none, (task) or (task, training)."
        )
    build = partial(factory, *(task, training)[:wanted], **arguments_for(factory, training.options))
    made = build()
    if isinstance(made, Learner):
        if training.local:  # a name that leads nowhere is a slip, whoever would use it
            load_factory("local", training.local)
        return made
    if (torch := sys.modules.get("torch")) and isinstance(made, torch.nn.Module):
        from clients.learners.neural.learner import NetworkLearner

        return NetworkLearner(build, task, training)
    raise InputError(
        f"model={training.model!r} returned a {type(made).__name__}. It must return a "
        "torch.nn.Module or a fedgen_flwr.Learner."
    )


def encoder_of(learner: Learner, task: Task) -> Encoder:
    """Return what turns raw rows into the learner's inputs."""
    return learner.encoder or Standardise(task.scaling)
