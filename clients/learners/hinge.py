"""Hinge-loss SGD as compiled loops. `tests/reference.py` has the plain version.

Every iterate has the form `w = anchor * w0 + scale * u`, where w0 is the round's first model and
u a combination of the shard's rows. Weight decay, the proximal pull and the projection change
only the two scalars. What is kept of u is either u itself (primal), or its products with the
shard's rows (dual), which the Gram matrix updates in O(rows) instead of O(features).
"""

import numba
import numpy as np

from clients.protocol.terms import Array

# Sums may be vectorised, but NaN must still propagate: it is how divergence is noticed.
_FAST_MATH = {"reassoc", "contract"}
_compile = numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
# Helpers take a matrix and a row's number, not a view of the row: updating a view's reference
# count takes longer than a whole step of the dual loop.
_helper = numba.njit(forceinline=True, fastmath=_FAST_MATH, error_model="numpy")


@_compile
def shuffled_epochs(seed: int, rows: int, epochs: int, batch_size: int) -> tuple[Array, Array]:
    """Return a new permutation of the rows for each epoch, end to end, and where batches stop."""
    order = np.empty(epochs * rows, np.uint32)
    per_epoch = -(-rows // batch_size)
    stops = np.empty(epochs * per_epoch, np.int64)
    state = np.uint64(seed)
    for epoch in range(epochs):
        block = order[epoch * rows : (epoch + 1) * rows]
        for row in range(rows):  # the inside-out Fisher-Yates shuffle, drawing from SplitMix64
            state += np.uint64(0x9E3779B97F4A7C15)
            bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            other = ((bits >> np.uint64(32)) * np.uint64(row + 1)) >> np.uint64(32)
            block[row] = block[other]
            block[other] = row
        for batch in range(per_epoch):
            stops[epoch * per_epoch + batch] = epoch * rows + min((batch + 1) * batch_size, rows)
    return order, stops


@_helper
def _dot(vector: Array, matrix: Array, row: int) -> float:
    """In the arrays' own precision, and in an order that depends on their length alone."""
    total = vector[0] * matrix[row, 0] * np.float32(0)
    for j in range(len(vector)):
        total += vector[j] * matrix[row, j]
    return float(total)


@_helper
def _add(vector: Array, factor: float, matrix: Array, row: int) -> None:
    for j in range(len(vector)):
        vector[j] += factor * matrix[row, j]


@_helper
def _four(index: Array, first: int) -> tuple[int, int, int, int]:
    """Return the next four rows, repeating the last where they run out.

    Reading four rows at once keeps more of memory's bandwidth busy than reading one.
    """
    last = len(index) - 1
    return (
        index[first],
        index[min(first + 1, last)],
        index[min(first + 2, last)],
        index[min(first + 3, last)],
    )


@_helper
def _products(vector: Array, x: Array, index: Array) -> Array:
    """Return x[index] @ vector."""
    products = np.empty(len(index) + 3)
    for first in range(0, len(index), 4):
        a, b, c, d = _four(index, first)
        sum_a = sum_b = sum_c = sum_d = vector[0] * x[a, 0] * np.float32(0)
        for j in range(len(vector)):
            sum_a += vector[j] * x[a, j]
            sum_b += vector[j] * x[b, j]
            sum_c += vector[j] * x[c, j]
            sum_d += vector[j] * x[d, j]
        products[first : first + 4] = sum_a, sum_b, sum_c, sum_d
    return products[: len(index)]


@_helper
def _combination(coefficients: Array, x: Array, index: Array) -> Array:
    """Return coefficients @ x[index], without reading the rows whose coefficient is zero."""
    used, factors, count = np.empty_like(index), np.zeros(len(index) + 3, x.dtype), 0
    for i in range(len(index)):
        if coefficients[i] != 0:
            used[count], factors[count] = index[i], coefficients[i]
            count += 1
    total = np.zeros(x.shape[1], x.dtype)
    for first in range(0, count, 4):
        a, b, c, d = _four(used[:count], first)
        p, q, r, s = factors[first], factors[first + 1], factors[first + 2], factors[first + 3]
        for j in range(len(total)):
            total[j] += p * x[a, j] + q * x[b, j] + r * x[c, j] + s * x[d, j]
    return total


@_helper
def _descend(
    source: Array,
    dual: bool,
    signs: Array,
    start: tuple[Array, float, float],
    batches: tuple[Array, Array],
    rates: Array,
    work: tuple[Array, Array, Array],
) -> tuple[float, float, float]:
    """Take all steps, and return the anchor, the scale and the intercept.

    `source` is the Gram matrix if `dual`, and otherwise the rows. `start` is w0's products with
    the rows and with itself, and the first intercept. `work` is what is kept of u, and u's
    coefficients, both zero at first; and room for a batch's violators.
    """
    (w0_x, w0_w0, b0), (order, stops), (kept, coefficients, violators) = start, batches, work
    lr, lr_ratio, has_intercept = rates[0], rates[1], rates[2]
    decay, proximal, radius = rates[3], rates[4], rates[5]
    fall = lr_ratio ** (1 / len(stops))
    if lr_ratio != 1:  # start so that the steps' mean is lr
        lr *= len(stops) * (1 - fall) / (1 - lr_ratio)
    anchor, scale, b, u_u, w0_u = 1.0, 1.0, b0, 0.0, 0.0
    first = 0
    for batch in range(len(stops)):
        stop, count = stops[batch], 0
        for at in range(first, stop):
            i = order[at]
            u_x = kept[i] if dual else _dot(kept, source, i)
            if not signs[i] * (anchor * w0_x[i] + scale * u_x + b) > 1:
                violators[count] = i
                count += 1
        shrink, intercept_lr = 1 - lr * (decay + proximal), lr * has_intercept
        anchor = anchor * shrink + lr * proximal
        scale *= shrink
        b -= intercept_lr * proximal * (b - b0)
        for at in range(count):
            i = violators[at]
            step = lr * signs[i] / ((stop - first) * scale)
            if radius > 0:
                u_u += step * (kept[i] if dual else _dot(kept, source, i))
            _add(kept, step, source, i)
            if radius > 0:  # |u|² grows by step * <x, u before + u after>
                u_u += step * (kept[i] if dual else _dot(kept, source, i))
                w0_u += step * w0_x[i]
            coefficients[i] += step
            b += intercept_lr * signs[i] / (stop - first)
        if radius > 0:
            w_w = anchor * anchor * w0_w0 + 2 * anchor * scale * w0_u + scale * scale * u_u
            if w_w > radius * radius:
                factor = radius / np.sqrt(w_w)
                anchor, scale = anchor * factor, scale * factor
        if scale < 1e-6:  # fold the scale into u before it underflows
            for j in range(len(kept)):
                kept[j] *= scale
            for j in range(len(coefficients)):
                coefficients[j] *= scale
            u_u, w0_u, scale = u_u * scale * scale, w0_u * scale, 1.0
        first, lr = stop, lr * fall
    return anchor, scale, b


@_compile
def hinge_sgd(
    model: Array,
    x: Array,
    index: Array,
    y: Array,
    gram: Array,
    order: Array,
    stops: Array,
    machines: int,
    rates: Array,
    trained: Array,
) -> None:
    """Run hinge SGD for one machine (class 1 against class 0), or for one for each class.

    Args:
        model: [machines * features] weights, then [machines] intercepts if there are any.
        x: [any rows, features].
        index: [rows]: which of them are the shard. The primal loop needs this to be all of them.
        y: [rows] class numbers.
        gram: The shard's Gram matrix for the dual loop, or an empty matrix for the primal one.
        order: The rows of all batches, end to end.
        stops: Where in `order` each batch ends.
        machines: 1, or the number of classes.
        rates: The job's `lr` and `lr_ratio`; 1 for an intercept; weight decay, proximal, radius.
        trained: Where the result goes, like `model`.
    """
    rows, features, dual = len(index), x.shape[1], len(gram) > 0
    for machine in range(machines):
        signs = np.where(y == (1 if machines == 1 else machine), 1.0, -1.0)
        first, at = machine * features, machines * features + machine
        w0, w = model[first : first + features], trained[first : first + features]
        w0_w0 = np.float64(_dot(w0, w0.reshape(1, -1), 0))
        w0_x = _products(w0, x, index) if w0_w0 != 0 else np.zeros(rows)
        start = w0_x, w0_w0, np.float64(model[at]) if at < len(model) else 0.0
        kept, coefficients = np.zeros(rows if dual else features), np.zeros(rows)
        work = kept, coefficients, np.empty(rows, np.uint32)
        if dual:
            anchor, scale, b = _descend(gram, True, signs, start, (order, stops), rates, work)
            u = _combination(coefficients, x, index)
            for j in range(features):
                w[j] = anchor * w0[j] + scale * u[j]
        else:
            anchor, scale, b = _descend(x, False, signs, start, (order, stops), rates, work)
            for j in range(features):
                w[j] = anchor * w0[j] + scale * kept[j]
        if at < len(model):
            trained[at] = b


@_compile
def hinge_sgd_batch(
    models: Array,
    rows: tuple[Array, Array, Array, Array],
    grams: Array,
    seeds: Array,
    pairs: Array,
    shape: tuple[int, int, int],
    rates: Array,
) -> Array:
    """Run `hinge_sgd` for every job of a `Batch`, without returning to Python in between.

    `rows` is its table, index, y and edges, `grams` its Gram matrices end to end, and `shape` the
    epochs, the batch size and the machines. `rates` has a row for each job.
    """
    (x, index, y, edges), (epochs, batch_size, machines) = rows, shape
    trained = np.empty((len(pairs), models.shape[1]))
    job, at = 0, 0
    for shard in range(len(seeds)):
        first, stop = edges[shard], edges[shard + 1]
        size = stop - first
        gram = grams[at : at + size * size].reshape(size, size)
        at += size * size
        order, stops = shuffled_epochs(seeds[shard], size, epochs, batch_size)
        while job < len(pairs) and pairs[job, 1] == shard:
            model, own, labels = models[pairs[job, 0]], index[first:stop], y[first:stop]
            hinge_sgd(model, x, own, labels, gram, order, stops, machines, rates[job], trained[job])
            job += 1
    return trained
