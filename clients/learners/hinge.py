"""Hinge-loss SGD as compiled loops. `tests/reference.py` has the plain version.

Every iterate has the form `w = anchor * w0 + scale * u + drift * o`, where w0 is the round's first
model, u a combination of the shard's rows, and o the gradient offset. Weight decay, the proximal
pull, the offset and the projection change only the three scalars. What is kept of u is either u
itself (primal), or its products with the shard's rows (dual), which the Gram matrix updates in
O(rows) instead of O(features).
"""

import numpy as np

from clients.learners.compiling import inlined, vectorised
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Training


@vectorised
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


def steps_of(job: Job, training: Training) -> tuple[Array, Array]:
    """Return the rows of all of a job's batches, end to end, and where each batch stops."""
    if job.steps is None:
        return shuffled_epochs(job.seed, len(job.shard.y), training.epochs, training.batch_size)
    return np.concatenate(job.steps).astype(np.uint32), np.cumsum([len(b) for b in job.steps])


# Helpers take a matrix and a row's number, not a view of the row: updating a view's reference
# count takes longer than a whole step of the dual loop.
@inlined
def _dot(vector: Array, matrix: Array, row: int) -> float:
    """In the arrays' own precision, and in an order that depends on their length alone."""
    total = vector[0] * matrix[row, 0] * np.float32(0)
    for j in range(len(vector)):
        total += vector[j] * matrix[row, j]
    return float(total)


@inlined
def _add(vector: Array, factor: float, matrix: Array, row: int) -> None:
    for j in range(len(vector)):
        vector[j] += factor * matrix[row, j]


@inlined
def _multiply(vector: Array, factor: float) -> None:
    for j in range(len(vector)):
        vector[j] *= factor


@inlined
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


@inlined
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


@vectorised
def products_and_squares(weights: Array, x: Array, index: Array) -> tuple[Array, Array]:
    """Return weights @ x[index].T and each row's squared length, fetching every row only once."""
    products = np.empty((len(weights), len(index)), np.float32)
    squares = np.empty(len(index), np.float32)
    for at in range(len(index)):
        squares[at] = _dot(x[index[at]], x, index[at])
        for run in range(len(weights)):
            products[run, at] = _dot(weights[run], x, index[at])
    return products, squares


@inlined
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


@inlined
def _u_dot(kept: Array, source: Array, dual: bool, row: int) -> float:
    return float(kept[row]) if dual else _dot(kept, source, row)


@inlined
def _sharpen(
    source: Array,
    dual: bool,
    signs: Array,
    batch: Array,
    margins: Array,
    has_intercept: float,
    sharpness: float,
) -> None:
    """Change a batch's margins to those at w + ρ g / |g|, where g is its gradient at w."""
    falls, g_g = np.zeros(len(batch)), 0.0
    for at, i in enumerate(batch):
        for other, k in enumerate(batch):
            if not margins[other] > 1:
                product = source[i, k] if dual else _dot(source[i], source, k)
                falls[at] += signs[i] * signs[k] * (product + has_intercept)
        if not margins[at] > 1:
            g_g += falls[at]
    if g_g > 0:
        margins[: len(batch)] -= sharpness * falls / np.sqrt(g_g)


@inlined
def _first_step(lr: float, lr_ratio: float, steps: int) -> tuple[float, float]:
    """Return the first step size and the factor to the next, so that their mean is `lr`."""
    fall = lr_ratio ** (1 / steps)
    return (lr if lr_ratio == 1 else lr * steps * (1 - fall) / (1 - lr_ratio)), fall


@inlined
def _descend(
    source: Array,
    dual: bool,
    signs: Array,
    fixed: tuple[Array, Array, float, float, float, float, float],
    plan: tuple[Array, Array, float, float],
    rule: Array,
    kept: Array,
    coefficients: Array,
) -> tuple[float, float, float, float]:
    """Take all steps, and return the anchor, the scale, the drift and the intercept.

    `source` is the Gram matrix if `dual`, and otherwise the rows. `fixed` has the products of w0
    and o with the rows and with each other, then their intercepts. `kept` is what is kept of u,
    and `coefficients` are u's; both are zero at first.
    """
    w0_x, o_x, w0_w0, w0_o, o_o, b0, o_b = fixed
    order, stops, mean_lr, lr_ratio = plan
    _, has_intercept, decay, radius, proximal, sharpness = rule
    lr, fall = _first_step(mean_lr, lr_ratio, len(stops))
    anchor, scale, drift, b, u_u, w0_u, o_u = 1.0, 1.0, 0.0, b0, 0.0, 0.0, 0.0
    first, margins = np.uint64(0), np.empty(len(order))
    for batch in range(len(stops)):
        stop = np.uint64(stops[batch])  # a signed index would be checked for wrapping around
        for at in range(first, stop):
            i = order[at]
            u_x = _u_dot(kept, source, dual, i)
            margins[at - first] = signs[i] * (anchor * w0_x[i] + scale * u_x + drift * o_x[i] + b)
        if sharpness > 0:
            _sharpen(source, dual, signs, order[first:stop], margins, has_intercept, sharpness)
        shrink, intercept_lr = 1 - lr * (decay + proximal), lr * has_intercept
        anchor, scale, drift = anchor * shrink + lr * proximal, scale * shrink, drift * shrink - lr
        b -= intercept_lr * (proximal * (b - b0) + o_b)
        for at in range(first, stop):
            if margins[at - first] > 1:
                continue
            i = order[at]
            step = lr * signs[i] / ((stop - first) * scale)
            if radius > 0:
                u_u += step * _u_dot(kept, source, dual, i)
            _add(kept, step, source, i)
            if radius > 0:  # |u|² grows by step * <x, u before + u after>
                u_u += step * _u_dot(kept, source, dual, i)
                w0_u, o_u = w0_u + step * w0_x[i], o_u + step * o_x[i]
            coefficients[i] += step
            b += intercept_lr * signs[i] / (stop - first)
        if radius > 0:
            w_w = anchor * anchor * w0_w0 + 2 * anchor * scale * w0_u + scale * scale * u_u
            w_w += drift * (drift * o_o + 2 * anchor * w0_o + 2 * scale * o_u)
            factor = radius / np.sqrt(w_w) if w_w > radius * radius else 1.0
            anchor, scale, drift = anchor * factor, scale * factor, drift * factor
        if scale < 1e-6:  # fold the scale into u before it underflows
            _multiply(kept, scale)
            _multiply(coefficients, scale)
            u_u, w0_u, o_u, scale = u_u * scale * scale, w0_u * scale, o_u * scale, 1.0
        first, lr = stop, lr * fall
    return anchor, scale, drift, b


@vectorised
def hinge_sgd(
    model: Array,
    offset: Array,
    x: Array,
    index: Array,
    y: Array,
    gram: Array,
    plan: tuple[Array, Array, float, float],
    rule: Array,
    weight: float,
    total: Array,
) -> None:
    """Run hinge SGD for one machine (class 1 against class 0), or for one for each class.

    Args:
        model: [machines * features] weights, then [machines] intercepts if there are any.
        offset: The gradient offset, like `model`; or empty.
        x: [any rows, features].
        index: [rows]: which of them are the shard. The primal loop needs this to be all of them.
        y: [rows] class numbers.
        gram: The shard's Gram matrix for the dual loop, or an empty matrix for the primal one.
        plan: The rows of all batches, end to end; where each batch ends; `Job.lr` and
            `Job.lr_ratio`.
        rule: The number of machines; 1 for an intercept and else 0; weight decay, radius, proximal
            and sharpness. The radius and the sharpness apply to each machine by itself.
        weight, total: The trained model is multiplied by the one, and added to the other.
    """
    rows, features, dual, machines = len(index), x.shape[1], len(gram) > 0, int(rule[0])
    for machine in range(machines):
        signs = np.where(y == (1 if machines == 1 else machine), 1.0, -1.0)
        first, at = machine * features, machines * features + machine
        w0, w = model[first : first + features], total[first : first + features]
        w0_w0 = np.float64(_dot(w0, w0.reshape(1, -1), 0)) if rule[3] > 0 else 0.0  # the radius
        w0_x = _products(w0, x, index) if w0.any() else np.zeros(rows)
        o, o_x, w0_o, o_o = offset[first : first + features], np.zeros(rows), 0.0, 0.0
        if len(o):
            o_x = _products(o, x, index)
            w0_o, o_o = _dot(w0, o.reshape(1, -1), 0), _dot(o, o.reshape(1, -1), 0)
        b0 = np.float64(model[at]) if at < len(model) else 0.0
        o_b = np.float64(offset[at]) if at < len(offset) else 0.0
        fixed = w0_x, o_x, w0_w0, np.float64(w0_o), np.float64(o_o), b0, o_b
        kept, coefficients = np.zeros(rows if dual else features), np.zeros(rows)
        if dual:
            anchor, scale, drift, b = _descend(
                gram, True, signs, fixed, plan, rule, kept, coefficients
            )
            u = _combination(coefficients, x, index)
            for j in range(features):
                w[j] += weight * (anchor * w0[j] + scale * u[j])
        else:
            anchor, scale, drift, b = _descend(
                x, False, signs, fixed, plan, rule, kept, coefficients
            )
            for j in range(features):
                w[j] += weight * (anchor * w0[j] + scale * kept[j])
        for j in range(len(o)):
            w[j] += weight * drift * o[j]
        if at < len(model):
            total[at] += weight * b


@vectorised
def hinge_sgd_batch(
    models: Array,
    rates: Array,
    x: Array,
    index: Array,
    y: Array,
    edges: Array,
    grams: Array,
    seeds: Array,
    jobs: tuple[Array, Array, Array],
    epochs: int,
    batch_size: int,
    rule: Array,
) -> Array:
    """Run `hinge_sgd` for every job of a `Batch`, without returning to Python in between.

    The arrays are the batch's, and `grams` has its Gram matrices end to end. `jobs` has its
    `pairs`, then the row of the result to which each job's model is added, and its weight there.
    """
    pairs, sums, weights = jobs
    totals, no_offset = np.zeros((sums.max() + 1, models.shape[1])), models[0, :0]
    job, at = 0, 0
    for shard in range(len(seeds)):
        own = slice(edges[shard], edges[shard + 1])
        size = own.stop - own.start
        gram = grams[at : at + size * size].reshape(size, size)
        at += size * size
        order, stops = shuffled_epochs(seeds[shard], size, epochs, batch_size)
        while job < len(pairs) and pairs[job, 1] == shard:
            run = pairs[job, 0]
            plan = order, stops, rates[run, 0], rates[run, 1]
            model, weight, total = models[run], weights[job], totals[sums[job]]
            hinge_sgd(model, no_offset, x, index[own], y[own], gram, plan, rule, weight, total)
            job += 1
    return totals
