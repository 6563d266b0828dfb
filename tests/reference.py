"""Plain versions of the fast kernels."""

import numpy as np


def hinge_sgd(
    w, b, x, signs, batches, *, lr, weight_decay=0, proximal=0, radius=0, intercept=False,
    offset=(0, 0), sharpness=0,
):  # fmt: skip
    """One two-class machine, a step at a time. `offset` is for the weights and the intercept."""
    w, w0, b0 = w.astype(float), w.astype(float), b

    def descent(w, b, batch):
        rows, labels = x[batch].astype(float), signs[batch]
        pulls = labels * (labels * (rows @ w + b) <= 1) / len(batch)
        return pulls @ rows, pulls.sum() * intercept

    for batch in batches:
        down, down_b = descent(w, b, batch)
        if sharpness and (length := np.sqrt(down @ down + down_b**2)):
            down, down_b = descent(
                w - sharpness * down / length, b - sharpness * down_b / length, batch
            )
        w = w + lr * (down - weight_decay * w - proximal * (w - w0) - offset[0])
        if intercept:
            b = b + lr * (down_b - proximal * (b - b0) - offset[1])
        if radius and np.linalg.norm(w) > radius:
            w = w * radius / np.linalg.norm(w)
    return w, b


def scaffold(model, rounds, descend, weights, lr, global_lr=1.0):
    """Algorithm 1 of Karimireddy et al. (2020), option II, with weighted clients.

    `rounds` maps, for each round, the clients that take part to their batches, and
    `descend(y, client, batch)` is the stochastic gradient.
    """
    x, c = model.astype(float), np.zeros(len(model))
    own = {client: np.zeros(len(model)) for client in weights}
    for batches_of in rounds:
        total = sum(weights[client] for client in batches_of)
        move, change = 0.0, 0.0
        for client, batches in batches_of.items():
            y = x.copy()
            for batch in batches:
                y -= lr * (descend(y, client, batch) - own[client] + c)
            updated = own[client] - c + (x - y) / (len(batches) * lr)
            move += weights[client] / total * (y - x)
            change += weights[client] / total * (updated - own[client])
            own[client] = updated
        x, c = x + global_lr * move, c + total / sum(weights.values()) * change
    return x
