"""SGD on the cross-entropy of a linear model, as a compiled loop.

`tests/reference.py` has the plain version.
"""

import numpy as np

from clients.learners.compiling import inlined, vectorised
from clients.protocol.arrays import Array


@inlined
def _fill_slopes(w: Array, b: Array, x: Array, rows: Array, y: Array, slopes: Array) -> None:
    """Set slopes[row, output] to the derivative of the batch's mean loss by that output."""
    outputs = len(w)
    for at in range(len(rows)):
        # With two classes there is one output, and the first class has the score 0.
        top = -np.inf if outputs > 1 else 0.0
        for output in range(outputs):
            score = np.float32(0)
            for j in range(w.shape[1]):
                score += w[output, j] * x[rows[at], j]
            slopes[at, output] = score + b[output]
            top = max(top, slopes[at, output])
        total = 0.0 if outputs > 1 else np.exp(-top)
        for output in range(outputs):
            slopes[at, output] = np.exp(slopes[at, output] - top)
            total += slopes[at, output]
        for output in range(outputs):
            is_true = y[at] == (output if outputs > 1 else 1)
            slopes[at, output] = (slopes[at, output] / total - is_true) / len(rows)


@inlined
def _add_gradient(
    w: Array, b: Array, factors: tuple[float, float], x: Array, rows: Array, slopes: Array
) -> None:
    """Add the batch's gradient, times a factor for the weights and one for the intercepts."""
    for output in range(len(w)):
        for at in range(len(rows)):
            step = np.float32(factors[0] * slopes[at, output])
            if abs(step) < 1e-20:  # it would change nothing, and subnormal numbers are slow
                continue
            for j in range(w.shape[1]):
                w[output, j] += step * x[rows[at], j]
            b[output] += factors[1] * slopes[at, output]


@vectorised
def softmax_sgd(
    w: Array,
    b: Array,
    constants: tuple[Array, Array],
    x: Array,
    order: Array,
    labels: Array,
    stops: Array,
    lrs: Array,
    rates: Array,
) -> None:
    """Take all steps in place.

    Args:
        w, b: [outputs, inputs] float32, and [outputs].
        constants: What every gradient has added beside the decay, shaped like `w` and `b`: the
            offset less proximal * w0. The first is empty if it is all 0.
        x: The shard, [rows, inputs].
        order, labels: The rows and the labels of all batches, end to end.
        stops, lrs: Where each batch ends, and its step size.
        rates: 1 for an intercept and else 0; then weight decay, proximal and sharpness.
    """
    has_intercept, decay, proximal, sharpness = rates
    slopes = np.empty((np.diff(np.append(0, stops)).max(), len(w)))
    weights, constant, first = w.reshape(-1), constants[0].reshape(-1), 0
    for step in range(len(stops)):
        rows, y, lr = order[first : stops[step]], labels[first : stops[step]], lrs[step]
        _fill_slopes(w, b, x, rows, y, slopes)
        if sharpness > 0:
            g, g_b = np.zeros_like(w), np.zeros_like(b)
            _add_gradient(g, g_b, (1.0, has_intercept), x, rows, slopes)
            length = np.sqrt((g * g).sum() + (g_b * g_b).sum())
            if length > 0:
                ascent = sharpness / length
                _fill_slopes(w + np.float32(ascent) * g, b + ascent * g_b, x, rows, y, slopes)
        if decay + proximal > 0:
            shrink = np.float32(lr * (decay + proximal))
            for j in range(len(weights)):
                weights[j] -= shrink * weights[j]
        for j in range(len(constant)):
            weights[j] -= np.float32(lr) * constant[j]
        for output in range(len(b)):
            b[output] -= lr * has_intercept * (proximal * b[output] + constants[1][output])
        _add_gradient(w, b, (-lr, -lr * has_intercept), x, rows, slopes)
        first = stops[step]
