"""Running an algorithm's hooks on a node, and refusing what they get wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Integral

import numpy as np

from clients.learners.base import Learner, honoured_by
from clients.protocol.algorithm import BYTES_PER_VALUE, Algorithm, Update, bytes_of
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.fault import Fault
from clients.protocol.job import Job
from clients.protocol.model import Training
from clients.protocol.plugins import build
from clients.protocol.run import Run

_OWN = "own layers"
"""The name, in a client's state, of the model's entries that `Algorithm.stays` marks."""
_FOR_READING = (
    "momentum", "class_weights", "start", "client_rows", "client", "round", "layout", "task",
    "batch_size",
)  # fmt: skip
"""The fields of a job that a hook may not set."""


def algorithm_of(run: Run, *, has_groups: bool) -> Algorithm | None:
    """Return a run's algorithm, or None if its jobs can stay packed as they are."""
    if run.algorithm:
        return build(run.algorithm, Algorithm)
    needs_jobs = has_groups or run.task.class_weights or run.noise or run.fault
    return Algorithm() if needs_jobs else None


def train_with_hooks(
    algorithm: Algorithm,
    learner: Learner,
    training: Training,
    jobs: list[Job],
    faults: list[Fault | None],
    train: Callable[[], Array],
) -> tuple[Array, list[Update], list[int]]:
    """Return the clients' models [jobs, parameters], what else they send, and their steps.

    A client that sends no model has the global one. `faults` has each job's, or None.
    """
    layout, stays = learner.layout, np.flatnonzero(algorithm.stays(learner.layout))
    shared = [job.model[stays] for job in jobs]
    for job, fault in zip(jobs, faults, strict=True):
        if _OWN in job.state:
            job.model[stays] = job.state[_OWN]
        if fault:
            _prepare(fault.prepare, job, learner, training)
        _prepare(algorithm.prepare, job, learner, training)
    # A learner may train a job's model in place.
    firsts = {at: jobs[at].model[layout.trained].copy() for at, own in enumerate(faults) if own}
    models = train() if algorithm.trains else np.array([job.model for job in jobs], np.float64)
    updates, steps, sent = [], [], layout.size - layout.frozen - len(stays)
    for at, (job, model, fault) in enumerate(zip(jobs, models, faults, strict=True)):
        trained, own_steps = model[layout.trained], job.step_count if algorithm.trains else 0
        job._scorer = learner
        job.train = further = _FurtherTraining(learner, training, replace(job))
        if fault:
            step = fault.tamper(job, trained - firsts[at])
            _require_shape(step, job, "What the fault's `tamper` returns")
            trained[:] = firsts[at] + step
        update = _checked(algorithm.finish(job, trained.copy()), job)
        steps.append(own_steps + further.steps)
        new = job.start if update.model is None else update.model
        if update.size is None:
            # A hook that hands back the global model sends none, unless training gave just that.
            is_sent = not np.array_equal(new, job.start) or (
                update.model is not None and np.array_equal(new, trained)
            )
            values = (sent if is_sent else max(sent - len(trained), 0)) * algorithm.trains
            update = replace(update, size=BYTES_PER_VALUE * values + bytes_of(update.send))
        trained[:] = new
        if len(stays):
            update = replace(update, state=update.state | {_OWN: model[stays].astype(np.float32)})
            model[stays] = shared[at]
        updates.append(update)
    return models, updates, steps


def sum_with_hooks(
    algorithm: Algorithm,
    learner: Learner,
    training: Training,
    jobs: list[Job],
    faults: list[Fault | None],
) -> list[Update]:
    """Return what clients send under an algorithm that neither trains nor sends a model."""
    updates = []
    for job, fault in zip(jobs, faults, strict=True):
        if fault:
            _prepare(fault.prepare, job, learner, training)
        _prepare(algorithm.prepare, job, learner, training)
        job._scorer = learner
        update = _checked(algorithm.finish(job, job.start), job)
        if update.model is not None:
            raise InputError("The strategy has sends_model = False. Return Update(None, send=...).")
        updates.append(
            replace(update, size=bytes_of(update.send)) if update.size is None else update
        )
    return updates


def _prepare(hook: Callable[[Job], None], job: Job, learner: Learner, training: Training) -> None:
    given, job._scorer = replace(job), learner
    hook(job)
    job._scorer = None  # while it trains, a learner cannot score another model
    _follow_changes(job, given, learner, training)


@dataclass
class _FurtherTraining:
    """Trains jobs that may differ from the `given` one as the learner allows, and counts steps."""

    learner: Learner
    training: Training
    given: Job
    steps: int = 0

    def __call__(self, job: Job) -> Array:
        job = replace(job, model=np.array(job.model, np.float32), _scorer=None)
        _follow_changes(job, self.given, self.learner, self.training)
        self.steps += job.step_count
        (model,) = self.learner.train([job])
        return np.array(model, np.float64)


def _follow_changes(job: Job, given: Job, learner: Learner, training: Training) -> None:
    """Make a hook's changes to the `given` job take effect, or refuse them."""
    _require_honoured(job, given, learner)
    has_other_rows = job.shard is not given.shard and len(job.shard.y) != len(given.shard.y)
    keeps_steps = job.steps is not None and job.steps is given.steps
    if has_other_rows and (keeps_steps or job.groups is not None):
        raise InputError(
            "The strategy gives job.shard another number of rows, but its steps or groups are for "
            "the old ones. Keep the rows, and choose among them with job.steps."
        )
    size = training.batch_size
    if job.step_count == given.step_count:
        if job.steps is not given.steps or job.shard is not given.shard:
            job.step_count = len(job.batches(training.epochs, size))
    elif not isinstance(job.step_count, Integral) or job.step_count < 1:
        raise InputError(f"job.step_count is {job.step_count!r}. Give a whole number from 1.")
    elif job.steps is not given.steps and job.steps is not None:
        if len(job.steps) != job.step_count:
            raise InputError("job.steps and job.step_count disagree. Set only one of them.")
    else:
        epochs = math.ceil(job.step_count / math.ceil(len(job.shard.y) / size))
        job.steps = list(islice(cycle(job.batches(epochs, size)), job.step_count))


def _require_honoured(job: Job, given: Job, learner: Learner) -> None:
    """Refuse a change to the `given` job that the learner would ignore."""
    for name in _FOR_READING:
        now, before = getattr(job, name), getattr(given, name)
        if now is not before and not np.array_equal(now, before):
            raise InputError(
                f"The strategy sets job.{name}, which would have no effect. It may set model, "
                "shard, seed, steps, step_count, lr, proximal, sharpness and gradient_offset."
            )

    changes = (
        ("lr", "lr", job.lr != given.lr),
        ("lr_ratio", "anneal", job.lr_ratio != given.lr_ratio),
        ("step_count", "epochs", job.step_count != given.step_count),
        ("proximal", "proximal", job.proximal != given.proximal),
        ("sharpness", "sharpness", job.sharpness != 0),
        ("gradient_offset", "gradient-offset", job.gradient_offset is not None),
    )
    for name, key, is_changed in changes:
        if is_changed and key not in (honoured_by(learner) or ()):
            raise InputError(
                f"The strategy sets job.{name}, which the model {type(learner).__name__} does not "
                f"declare that it honours. Use it in `train`, and list {key.replace('-', '_')!r} "
                "in `honours`."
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


def personal_model(
    algorithm: Algorithm, learner: Learner, training: Training, job: Job
) -> Array | None:
    """Return a client's own whole model, with the buffers that its training left.

    A client that has no layers of its own yet, as an unseen one, makes them by one local training.
    """
    stays = algorithm.stays(learner.layout)
    train_whole = _FurtherTraining(learner, training, replace(job))
    if _OWN in job.state and stays.any():
        job.model[stays] = job.state[_OWN]
    elif stays.any():
        job.model[:] = train_whole(job)
    whole, job._scorer = job.model.copy(), learner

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
