"""Clipping each client's update and adding noise to it, whatever the algorithm."""

import numpy as np

from clients.jobs import Visit
from clients.protocol.messages import add_to
from clients.protocol.seeds import Purpose, stream
from clients.protocol.specs import Array, Layout
from clients.totals import Totals


def perturb(totals: Totals, visits: list[Visit], models: Array, layout: Layout) -> None:
    """Change `models` [visits, parameters] in place, and note what their runs want of the noise.

    The noise follows from the seed, which the server knows, so it gives no privacy.
    """
    request, reply = totals.request, totals.reply
    training = request.runs[visits[0].run].training
    if not (training.clip or training.update_noise):
        return
    for visit, model in zip(visits, models[:, layout.trained], strict=True):
        run, start = request.runs[visit.run], totals.starts[visit.run, layout.trained]
        update = model - start
        if not np.abs(update).max() < np.finfo(np.float32).max:
            continue  # it has diverged, which clipping must not hide
        if training.clip and (norm := np.linalg.norm(update)) > training.clip:
            update *= training.clip / norm
        if scale := training.update_noise:
            key = (run.trial, run.repeat, visit.client, request.round)
            draws = stream(training.seed, Purpose.UPDATE_NOISE, *key)
            noise = scale * draws.standard_normal(len(update))
            if run.wanted.divergences:
                kl = update @ update / (2 * scale**2)
                log_ratio = kl + update @ noise / scale**2
                reply.slot("divergences", (totals.count, 2))[visit.assignment] = kl, log_ratio
            if run.wanted.noise:
                add_to(reply.sums[visit.run], {"noise": noise}, visit.weight)
            update += noise
        model[:] = start + update
