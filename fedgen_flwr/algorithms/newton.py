"""The exact solver of `model=logistic`, which the key `solver` chooses."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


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
        y, layout = job.shard.y, job.layout
        x = job.shard.x.reshape(len(y), -1).astype(np.float64)
        outputs = layout.weights // x.shape[1]
        # places[output, input] is where that coefficient lies in the flat model.
        places = np.arange(layout.weights).reshape(outputs, -1)
        if layout.intercept:
            x = np.column_stack([x, np.ones(len(x))])
            places = np.column_stack([places, layout.weights + np.arange(outputs)])
        scores = x @ trained[places].T
        if outputs == 1:  # of two classes, the first has the score 0
            scores = np.column_stack([np.zeros(len(x)), scores])
        log_p = special.log_softmax(scores, axis=1)
        p = np.exp(log_p[:, -outputs:])
        is_true = y[:, None] == np.arange(scores.shape[1])[-outputs:]

        shares = np.array(job.class_weights)[y] if job.class_weights else np.ones(len(y))
        shares /= job.client_rows
        gradient, hessian = np.zeros(len(trained)), np.zeros((len(trained), len(trained)))
        gradient[places] = (p - is_true).T * shares @ x
        for output, own in enumerate(places):
            curvature = p[:, [output]] * ((np.arange(outputs) == output) - p)
            weighted = (curvature[:, :, None] * x[:, None, :]).reshape(len(x), -1)
            hessian[np.ix_(own, places.ravel())] = x.T * shares @ weighted
        loss = -log_p[np.arange(len(y)), y] @ shares
        return Update(trained, send={"loss": loss, "gradient": gradient, "hessian": hessian})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        decay = self.weight_decay * (np.arange(len(round.model)) < round.layout.weights)
        loss = round.means["loss"] + decay @ round.model**2 / 2
        if loss > state["loss"] + 1e-9:
            return (state["model"] + round.model) / 2, state
        gradient = round.means["gradient"] + decay * round.model
        # Of least norm, since adding a number to every class's intercept changes nothing.
        step = np.linalg.lstsq(round.means["hessian"] + np.diag(decay), gradient, rcond=1e-12)[0]
        if round.number == 1:  # where all classes are equally likely, many make it overshoot
            step *= min(1, 4 / max(round.layout.intercept, 1))
        return round.model - step, {"model": round.model, "loss": np.array(loss)}
