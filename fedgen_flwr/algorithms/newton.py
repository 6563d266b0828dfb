"""The exact solver of `model=logistic`, which the key `solver` chooses."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from clients.learners.affine import design_matrix
from clients.learners.base import are_true
from fedgen_flwr import Algorithm, Array, Arrays, Job, Layout, Round, Task, Update


@dataclass(frozen=True)
class Newton(Algorithm):
    """Newton's method on the clients' mean cross-entropy, plus weight_decay / 2 * |weights|².

    Each client sends the mean loss, gradient and Hessian of all its training rows. Their weighted
    means are the pooled ones, so the rounds are those of a fit in one place. A step that raises
    the loss is halved in the next round.
    """

    weight_decay: float = 0.0
    trains = False
    all_rows = True

    def init(self, model: Array) -> Arrays:
        return {"model": model, "loss": np.array(np.inf)}

    def finish(self, job: Job, trained: Array) -> Update:
        x, y = design_matrix(job.shard.x, job.layout), job.shard.y
        places = places_of(job.layout, job.task)
        outputs = len(places)
        scores = x @ trained[places].T
        if outputs == 1:  # of two classes, the first has the score 0
            scores = np.column_stack([np.zeros(len(x)), scores])
        log_p = special.log_softmax(scores, axis=1)
        p = np.exp(log_p[:, -outputs:])

        shares = job.row_weights / job.client_rows
        gradient = np.zeros(len(trained))
        gradient[places] = (p - are_true(y, outputs)).T * shares @ x
        sums = {"loss": -log_p[np.arange(len(y)), y] @ shares, "gradient": gradient}
        return Update(trained, send=sums | self._curvature(job, x, p, shares, places))

    def _curvature(self, job: Job, x: Array, p: Array, shares: Array, places: Array) -> Arrays:
        """Return a client's second derivatives, from its probabilities `p` [rows, outputs]."""
        hessian = np.zeros((places.size, places.size))
        hessian[np.ix_(places.ravel(), places.ravel())] = hessian_of(x, p, shares)
        return {"hessian": hessian}

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        decay, loss, gradient = self._penalised(round)
        if loss > state["loss"] + 1e-9:  # the last step went too far
            return (state["model"] + round.model) / 2, state
        step = solve(round.means["hessian"] + np.diag(decay), gradient)
        if round.number == 1:  # where all classes are equally likely, many make it overshoot
            step *= min(1, 4 / max(round.layout.intercept, 1))
        return round.model - step, {"model": round.model, "loss": loss}

    def _penalised(self, round: Round) -> tuple[Array, Array, Array]:
        """Return each parameter's weight decay, and the loss and the gradient with the penalty."""
        decay = self.weight_decay * (np.arange(len(round.model)) < round.layout.weights)
        loss = np.array(round.means["loss"] + decay @ round.model**2 / 2)
        return decay, loss, round.means["gradient"] + decay * round.model


def hessian_of(x: Array, p: Array, shares: Array) -> Array:
    """Return the Hessian of the rows' weighted cross-entropy, in the order of `places_of`."""
    blocks = []
    for output in range(p.shape[1]):
        curvature = p[:, [output]] * ((np.arange(p.shape[1]) == output) - p)
        blocks.append(x.T * shares @ (curvature[:, :, None] * x[:, None, :]).reshape(len(x), -1))
    return np.concatenate(blocks)


def places_of(layout: Layout, task: Task) -> Array:
    """Return where each coefficient lies in the flat model: [outputs, inputs and the intercept]."""
    places = np.arange(layout.weights).reshape(-1, task.inputs)
    if layout.intercept:
        return np.column_stack([places, layout.weights + np.arange(len(places))])
    return places


def solve(hessian: Array, gradient: Array) -> Array:
    """Return the step of least norm, since a number added to all intercepts changes nothing."""
    return np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]
