"""The one way out of a node. Whatever is to protect a site's rows goes into one of two lists.

`UPDATE_STEPS` change each client's trained model before it is added to the others. `REPLY_STEPS`
see every reply, those of the set-up and the failures too, just before it is sent. What a statistic
may send follows from its trait, in `protection/traits.py`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from clients.protection import description, log, masks
from clients.protection.site import Site
from clients.protocol.arrays import Array, add_to
from clients.protocol.errors import InputError, OwnersError, ReadingError, RunError
from clients.protocol.messages import (
    NOISE,
    Describe,
    Description,
    Failure,
    Reply,
    Request,
    RoundRequest,
    Sums,
)
from clients.protocol.model import Training
from clients.protocol.run import Run
from clients.protocol.seeds import Purpose, stream


@dataclass(frozen=True)
class Sender:
    """Whose update it is, and its run's `sums`, to which a step can add."""

    run: Run
    client: str
    weight: float
    round: int
    sums: Sums


def clip(update: Array, sender: Sender) -> Array:
    """Shorten an update [trained parameters] to the key `clip`."""
    longest, norm = sender.run.training.clip, np.linalg.norm(update)
    return update * (longest / norm) if longest < norm else update


def add_noise(update: Array, sender: Sender) -> Array:
    """Add the key `update-noise`. It follows from the seed, so it gives no privacy."""
    run, deviation = sender.run, sender.run.training.update_noise
    key = (run.trial, run.repeat, sender.client, sender.round)
    generator = stream(run.training.seed, Purpose.UPDATE_NOISE, *key)
    noise = deviation * generator.standard_normal(len(update))
    # How far the noisy update is from pure noise: on average, and as it was drawn.
    kl = update @ update / (2 * deviation**2)
    sums = sender.sums.setdefault(NOISE, {})
    add_to(sums, {"kl": kl, "log_ratio": kl + update @ noise / deviation**2})
    add_to(sums, {"sum": noise}, sender.weight)
    return update + noise


UpdateStep: TypeAlias = Callable[[Array, Sender], Array]
UPDATE_STEPS: dict[str, UpdateStep] = {"clip": clip, "update_noise": add_noise}
"""In their order, each under the field of `Training` that turns it on by leaving its default."""


def steps_in_force(training: Training) -> list[UpdateStep]:
    """Return the steps that a run's keys have turned on."""
    is_on = {name: getattr(training, name) != getattr(Training, name) for name in UPDATE_STEPS}
    return [step for name, step in UPDATE_STEPS.items() if is_on[name]]


def release_update(model: Array, start: Array, scale: float, sender: Sender) -> None:
    """Pass a model's step from `start` through the steps, and then `scale` it, in place."""
    update = model - start
    if np.abs(update).max() < np.finfo(np.float32).max:  # clipping must not hide a divergence
        for step in steps_in_force(sender.run.training):
            update = step(update, sender)
        model[:] = start + scale * update


def limit_description(reply: object, request: Request | None, site: Site) -> object:
    """Apply a policy to what a site says of its data."""
    if isinstance(reply, Description) and isinstance(request, Describe):
        return description.as_it_may_leave(reply, request, site)
    return reply


def log_own_figures(reply: object, request: Request | None, site: Site) -> object:
    """Under masks the server gets no figure by site, so a site keeps its own for its owner."""
    if not (isinstance(reply, Reply) and isinstance(request, RoundRequest)):
        return reply
    if site.policy and request.masking and (line := log.own_figures(reply, request)):
        site.records.append(line)
    return reply


def mask(reply: object, request: Request | None, site: Site) -> object:
    """Under secure sums, mask all that the server needs only as a total."""
    if isinstance(reply, Reply) and isinstance(request, RoundRequest) and request.masking:
        return masks.mask(reply, request, site)
    return reply


def keep_cells_out_of_failures(reply: object, request: Request | None, site: Site) -> object:
    """Under a policy, leave a reason that may quote a cell in the site's log."""
    if not (site.policy and isinstance(reply, Failure) and reply.may_quote_cells):
        return reply
    what = "Its file cannot be read with these keys" if reply.is_bad_input else "It failed"
    reason = (
        f"{what}. The reason may quote a cell, so it stays at the site. Ask the site's owner to "
        "run `fedgen deploy log`."
    )
    return Failure(reason, reply.is_bad_input, kept_back=reply.reason)


def write_to_log(reply: object, request: Request | None, site: Site) -> object:
    """Under a policy, nothing leaves that is not in the log."""
    if not site.policy:
        return reply
    try:
        site.records.append(log.entry(reply, request))
    except Exception:
        logging.getLogger("fedgen").exception("The log cannot be written")
        return Failure("Its log cannot be written, so it sends nothing. Tell its owner.", False)
    return reply


REPLY_STEPS: tuple[Callable[[object, Request | None, Site], object], ...] = (
    limit_description,
    log_own_figures,
    mask,
    keep_cells_out_of_failures,
    write_to_log,
)


def failure(error: Exception) -> Failure:
    """Return what a node says in place of a reply."""
    if isinstance(error, OwnersError):
        return Failure(str(error), True, kept_back=error.remedy)
    if isinstance(error, InputError):
        return Failure(str(error), True, may_quote_cells=isinstance(error, ReadingError))
    logging.getLogger("fedgen").error("A node failed to answer", exc_info=error)
    reason = f"{type(error).__name__}: {error}"
    return Failure(reason, False, may_quote_cells=not isinstance(error, RunError))


def release_reply(reply: object, request: Request | None, site: Site) -> object:
    """Return a reply as it may leave. If a step refuses it or fails, that leaves in its place."""
    for step in REPLY_STEPS:
        try:
            reply = step(reply, request, site)
        except Exception as error:
            reply = failure(error)
    return reply
