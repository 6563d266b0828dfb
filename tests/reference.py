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


def softmax_gradient(model, x, y, classes):
    """Of the mean cross-entropy, for all weights and then the intercepts. Of two classes, the
    first has the score 0."""
    outputs = 1 if classes == 2 else classes
    scores = x @ model[:-outputs].reshape(outputs, -1).T + model[-outputs:]
    scores = np.column_stack([np.zeros((len(x), classes - outputs)), scores])
    p = np.exp(scores - scores.max(axis=1, keepdims=True))
    slopes = (p / p.sum(axis=1, keepdims=True) - np.eye(classes)[y])[:, -outputs:] / len(x)
    return np.concatenate([(slopes.T @ x).ravel(), slopes.sum(axis=0)])


def _local_models(x, batches_of, weights, direction, lr):
    """Return each client's model after SGD along `direction`, and its share of the weight."""
    models = []
    for client, batches in batches_of.items():
        y = x.copy()
        for batch in batches:
            y = y - lr * direction(y, client, batch)
        models.append(y)
    shares = np.array([weights[client] for client in batches_of], float)
    return np.array(models), shares / shares.sum()


def fedprox(model, rounds, descend, weights, lr, mu=0.01):
    """Algorithm 2 of Li et al. (2020), with SGD as the inexact solver."""
    x = model.astype(float)
    for batches_of in rounds:

        def direction(y, client, batch, x=x):
            return descend(y, client, batch) + mu * (y - x)

        models, p = _local_models(x, batches_of, weights, direction, lr)
        x = p @ models
    return x


def fedsam(model, rounds, descend, weights, lr, rho=0.05):
    """Algorithm 1 of Qu et al. (2022), with a global step size of 1."""

    def direction(y, client, batch):
        g = descend(y, client, batch)
        return descend(y + rho * g / np.linalg.norm(g), client, batch) if g.any() else g

    x = model.astype(float)
    for batches_of in rounds:
        models, p = _local_models(x, batches_of, weights, direction, lr)
        x = p @ models
    return x


def fednova(model, rounds, descend, weights, lr):
    """Equation 7 of Wang et al. (2020) for plain SGD, where τ_eff is the mean number of steps."""
    x = model.astype(float)
    for batches_of in rounds:
        models, p = _local_models(x, batches_of, weights, descend, lr)
        tau = np.array([len(batches) for batches in batches_of.values()])
        d = (x - models) / (lr * tau[:, None])
        x = x - (p @ tau) * lr * (p @ d)
    return x


def fedyogi(model, rounds, descend, weights, lr, eta=0.003, beta_1=0.9, beta_2=0.99, tau=1e-4):
    """Algorithm 2 of Reddi et al. (2021)."""
    x, m, v = model.astype(float), 0.0, tau**2
    for batches_of in rounds:
        models, p = _local_models(x, batches_of, weights, descend, lr)
        delta = p @ (models - x)
        m = beta_1 * m + (1 - beta_1) * delta
        v = v - (1 - beta_2) * delta**2 * np.sign(v - delta**2)
        x = x + eta * m / (np.sqrt(v) + tau)
    return x
