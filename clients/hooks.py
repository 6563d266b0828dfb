"""Running an algorithm's hooks on a node, and refusing what they get wrong."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clients.learners.base import Learner, honoured_by
from clients.protocol.algorithm import BYTES_PER_VALUE, Algorithm, Update, bytes_of
from clients.protocol.errors import InputError
from clients.protocol.job import Job
from clients.protocol.plugins import build
from clients.protocol.specs import Array, Run

_OWN = "own layers"
"""In a client's state, the entries that an algorithm `stays` with it."""


def algorithm_of(run: Run) -> Algorithm | None:
    """Return a run's algorithm, or None if its jobs can stay packed as they are."""
    if run.algorithm:
        return build(run.algorithm, Algorithm)
    return Algorithm() if run.task.class_weights or run.noise else None


def train_with_hooks(
    algorithm: Algorithm, learner: Learner, jobs: list[Job], train: Callable[[], Array]
) -> tuple[Array, list[Update]]:
    """Return the clients' models, [jobs, parameters], and what else they send and remember."""
    layout, stays = learner.layout, algorithm.stays(learner.layout)
    shared, trainers = [job.model[stays] for job in jobs], [_trainer(learner, job) for job in jobs]
    for job in jobs:
        lr, proximal = job.lr, job.proximal
        if _OWN in job.state:
            job.model[stays] = job.state[_OWN]
        algorithm.prepare(job)
        _require_honoured(job, learner, lr, proximal)

    models = train() if algorithm.trains else np.array([job.model for job in jobs], np.float64)
    updates, sent = [], layout.size - layout.frozen - int(stays.sum())
    for job, model, first, trainer in zip(jobs, models, shared, trainers, strict=True):
        trained, job.train = model[layout.trained], trainer
        update = _checked(algorithm.finish(job, trained.copy()), job)
        new = job.start if update.model is None else update.model
        is_sent = not np.array_equal(new, job.start) or (
            update.model is not None and np.array_equal(new, trained)
        )
        values = (sent if is_sent else max(sent - len(trained), 0)) * algorithm.trains
        if update.size is None:
            update = replace(update, size=BYTES_PER_VALUE * values + bytes_of(update.send))
        trained[:] = new
        if len(first):
            update = replace(update, state=update.state | {_OWN: model[stays].astype(np.float32)})
            model[stays] = first
        updates.append(update)
    return models, updates


def _trainer(learner: Learner, job: Job) -> Callable[[Job], Array]:
    """Return what trains further jobs, which may differ from this one as its learner allows."""
    lr, proximal = job.lr, job.proximal

    def train(other: Job) -> Array:
        _require_honoured(other, learner, lr, proximal)
        (model,) = learner.train([replace(other, model=np.array(other.model, np.float32))])
        return np.array(model, np.float64)

    return train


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


def _checked(update: object, job: Job) -> Update:
    """Return what `finish` returned, if it is an `Update` that fits the model."""
    if not isinstance(update, Update):
        raise InputError(
            f"The strategy's `finish` returned a {type(update).__name__}. It must return a "
            "fedgen_flwr.Update."
        )
    if update.model is not None:
        _require_shape(update.model, job, "Update.model")
    if update.size is not None and not 0 <= update.size < np.inf:
        raise InputError(f"Update.size is {update.size}. Give a number of bytes.")
    for name, value in (*update.send.items(), *update.state.items()):
        if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
            raise InputError(f"The strategy's `finish` returned {name!r}. Give arrays of numbers.")
    return update


def personal_model(algorithm: Algorithm, learner: Learner, job: Job) -> Array | None:
    """Return a client's own whole model, with the buffers that its training left.

    A client that has no layers of its own yet, as an unseen one, makes them by one local training.
    """
    stays, train_whole = algorithm.stays(learner.layout), _trainer(learner, job)
    if _OWN in job.state and stays.any():
        job.model[stays] = job.state[_OWN]
    elif stays.any():
        job.model[:] = train_whole(job)
    whole = job.model.copy()

    def train(job: Job) -> Array:
        whole[:] = train_whole(job)
        return whole[job.layout.trained].astype(np.float64)

    if (own := algorithm.personalise(job, train)) is None:
        return whole if stays.any() else None
    if np.shape(own) == whole.shape:
        return np.asarray(own, np.float32)
    _require_shape(own, job, "What `personalise` returns")
    whole[job.layout.trained] = own
    return whole


def _require_shape(array: Array, job: Job, what: str) -> None:
    if np.shape(array) != job.start.shape:
        raise InputError(
            f"{what} has shape {np.shape(array)}. It must cover the trained parameters, as "
            f"job.start does: {job.start.shape}."
        )
