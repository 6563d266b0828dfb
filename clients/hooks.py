"""Running an algorithm's hooks on a node, and refusing what they get wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from clients.learners.base import Learner, honoured_by
from clients.protocol.algorithm import Algorithm, Update
from clients.protocol.errors import InputError
from clients.protocol.job import Job
from clients.protocol.plugins import build
from clients.protocol.specs import Array, Run


def algorithm_of(run: Run) -> Algorithm | None:
    """Return a run's algorithm, or None if its jobs can stay packed as they are."""
    if run.algorithm:
        return build(run.algorithm, Algorithm)
    return Algorithm() if run.task.class_weights or run.noise else None


@contextmanager
def honoured(job: Job, learner: Learner) -> Iterator[None]:
    """Refuse a change to the job that its learner would silently ignore."""
    lr, proximal = job.lr, job.proximal
    yield
    _require_honoured(job, learner, lr, proximal)


def _require_honoured(job: Job, learner: Learner, lr: float, proximal: float) -> None:
    changed = {
        "lr": job.lr != lr,
        "proximal": job.proximal != proximal,
        "sharpness": job.sharpness != 0,
        "gradient-offset": job.gradient_offset is not None,
    }
    if ignored := {name for name in changed if changed[name]} - set(honoured_by(learner) or ()):
        field = min(ignored).replace("-", "_")
        raise InputError(
            f"The strategy sets job.{field}, which the model {type(learner).__name__} does not "
            f"declare that it honours. Use it in `train`, and list {field!r} in `honours`."
        )
    if job.gradient_offset is not None:
        _require_shape(job.gradient_offset, job, "job.gradient_offset")


def checked(update: object, job: Job) -> Update:
    """Return what `finish` returned, if it is an `Update` that fits the model."""
    if not isinstance(update, Update):
        raise InputError(
            f"The strategy's `finish` returned a {type(update).__name__}. It must return a "
            "fedgen_flwr.Update."
        )
    _require_shape(update.model, job, "Update.model")
    for name, value in (*update.send.items(), *update.state.items()):
        if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
            raise InputError(f"The strategy's `finish` returned {name!r}. Give arrays of numbers.")
    return update


def personal_model(algorithm: Algorithm, learner: Learner, job: Job) -> Array | None:
    """Return a client's own whole model, with the buffers that its training left."""
    whole, lr, proximal = job.model.copy(), job.lr, job.proximal

    def train(job: Job) -> Array:
        _require_honoured(job, learner, lr, proximal)
        (whole[:],) = learner.train([job])
        return whole[job.layout.trained].astype(np.float64)

    if (own := algorithm.personalise(job, train)) is None:
        return None
    _require_shape(own, job, "What `personalise` returns")
    whole[job.layout.trained] = own
    return whole


def _require_shape(array: Array, job: Job, what: str) -> None:
    if np.shape(array) != job.start.shape:
        raise InputError(
            f"{what} has shape {np.shape(array)}. It must cover the trained parameters, as "
            f"job.start does: {job.start.shape}."
        )
