"""From the key `model` to a family and a learner."""

import copy
import inspect
import math
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any

from clients.learners.base import Learner
from clients.learners.effects import Effects
from clients.learners.encoders import Encoder, Standardise
from clients.learners.family import DataFacts, Family, Keys, PrivateSteps
from clients.learners.linear import LinearRegression
from clients.learners.logistic import LogisticRegression
from clients.learners.svm import SVM
from clients.learners.trees.learner import BoostedTrees
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError
from clients.protocol.model import NODES_LEARNER, Task, Training
from clients.protocol.plugins import arguments_for, load_factory

_MANY_INPUTS = 1000
"""With more inputs, the usual step size of `mlp` is too large."""
_SMALL_IMAGE = 16 * 16
_RESNET = Family(defaults={"batch-size": 128, "lr": 0.1, "weight-decay": 5e-4}, needs_torch=True)


def _usual_mlp(keys: Keys, data: DataFacts) -> dict[str, float]:
    if (inputs := math.prod(data.shape)) > _MANY_INPUTS:
        return {"lr": 0.01}
    # The user's images are scaled by constants, so they are not centred as MNIST's are.
    are_own_images = data.is_own and len(data.shape) == 3
    return {"lr": 0.03} if are_own_images and inputs > _SMALL_IMAGE else {}


def _private_mlp(keys: Keys, data: DataFacts) -> PrivateSteps:
    if data.squared_length:  # a table's gradients agree more, so such steps would overshoot
        return PrivateSteps()
    return PrivateSteps(noise=0.075, most_lr=4, anneal=0.3, most_batches=8)


# The families of `neural/networks.py`, which a server must know without PyTorch.
_NETWORKS = {
    "mlp": Family(
        "a multilayer perceptron",
        defaults={"epochs": 20, "batch-size": 10, "lr": 0.1},
        defaults_for=_usual_mlp,
        needs_torch=True,
        gets_baselines=True,
        private_steps=_private_mlp,
        scales_label=True,
        input_keys=("hidden",),
    ),
    "cnn": Family(needs_torch=True),
    "resnet8": _RESNET,
    "resnet20": _RESNET,
    "resnet56": _RESNET,
}


_LEARNERS = {
    "svm": SVM,
    "logistic": LogisticRegression,
    "linear": LinearRegression,
    "effects": Effects,
    "trees": BoostedTrees,
}
FAMILIES = {name: learner.family for name, learner in _LEARNERS.items()} | _NETWORKS
BUILT_IN = {name: f"{kind.__module__}:{kind.__name__}" for name, kind in _LEARNERS.items()} | {
    name: f"clients.learners.neural.networks:{name}" for name in _NETWORKS
}
Factory = Callable[..., Any]
"""Takes nothing, a `Task`, or a `Task` and a `Training`; returns a `Learner` or an `nn.Module`."""
_unforkable: set[str] = set()
"""The models whose learners this process has made, and which would not work after a fork."""


def forget_learners() -> None:
    """Start a study afresh, since a notebook may have redefined the user's factory."""
    make_learner.cache_clear()
    family_of.cache_clear()
    _unforkable.clear()


@cache
def family_of(model: str) -> Family:
    """Return the family that a model declares, or else the plain `Family`.

    A server need not be able to import the user's model. If the nodes' learner then has a
    family that the server lacks, the planner refuses the study.
    """
    if model in FAMILIES or model == NODES_LEARNER:
        return FAMILIES.get(model, Family())
    try:
        declared = getattr(load_factory("model", model), "family", None)
    except InputError:
        return Family()
    return declared if isinstance(declared, Family) else Family()


def learners_survive_fork() -> bool:
    """Whether every learner that this process holds still works after a fork."""
    return not _unforkable


@lru_cache(maxsize=32)
def make_learner(task: Task, training: Training, factory: Factory | None = None) -> Learner:
    """Return the learner that `factory` makes, or else the one that `training.model` names."""
    learner = _build(task, training, factory)
    if not learner.survives_fork:
        _unforkable.add(training.model)
    return learner


def builder(task: Task, training: Training, factory: Factory | None) -> "partial[Any]":
    """Return what makes a learner or a module, with its arguments."""
    if factory is None:
        if training.model == NODES_LEARNER:
            raise InputError(
                "This model was trained by the nodes' own learner, whose name it does not have. "
                "Load it in Python with results.estimator(model='module:factory')."
            )
        if family_of(training.model).needs_torch and find_spec("torch") is None:
            raise InputError(
                f"model={training.model!r} needs PyTorch. In FedGen's folder, run: pip install "
                "'.[torch]'. For a site's container, set FEDGEN_TARGET=site in its site.env."
            )
        factory = load_factory("model", BUILT_IN.get(training.model, training.model))

    if (wanted := _arguments_of(factory)) > 2:
        raise InputError(
            f"model={training.model!r} takes {wanted} arguments. Name a function that takes "
            "none, (task) or (task, training)."
        )
    return partial(factory, *(task, training)[:wanted], **arguments_for(factory, training.options))


def _build(task: Task, training: Training, factory: Factory | None) -> Learner:
    build = builder(task, training, factory)
    made = build()
    if isinstance(made, Learner):
        if training.local:  # a name that leads nowhere is a slip, whoever would use it
            load_factory("local", training.local)
        return made
    if (torch := sys.modules.get("torch")) and isinstance(made, torch.nn.Module):
        from clients.learners.neural.learner import NetworkLearner

        is_the_users = training.model not in BUILT_IN
        reads_training = is_the_users and len(build.args) == 2
        if is_the_users and set(made.parameters()) & set(build().parameters()):
            build = partial(_copy_from, build)
        # A user's module predicts in the label's own units, as its author expects.
        is_scaled = family_of(training.model).scales_label and not task.classes
        scaling = task.label_scaling if is_scaled else Scaling()
        return NetworkLearner(
            build, task, training, reads_training=reads_training, label_scaling=scaling
        )
    raise InputError(
        f"model={training.model!r} returned a {type(made).__name__}. It must return a "
        "torch.nn.Module or a fedgen_flwr.Learner."
    )


def _copy_from(build: Callable[[], Any]) -> Any:
    """A factory that hands out the same layers again must not have them trained in place."""
    return copy.deepcopy(build())


def _arguments_of(factory: Factory) -> int:
    parameters = inspect.signature(factory).parameters.values()
    required = (p for p in parameters if p.default is p.empty)
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required)


def takes_task(model: str, factory: Factory | None = None) -> bool:
    """Whether a model is built to the shape of the rows. The user's may have a fixed one."""
    if factory is None and (model in BUILT_IN or model == NODES_LEARNER):
        return True
    return _arguments_of(factory or load_factory("model", model)) > 0


def encoder_of(learner: Learner, task: Task) -> Encoder:
    """Return what turns raw rows into the learner's inputs."""
    return learner.encoder or Standardise(task.scaling)
