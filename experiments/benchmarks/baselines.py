"""Federated SVMs as they are usually written, with scikit-learn."""

from collections.abc import Callable
from functools import cache

import numpy as np
from sklearn.linear_model import SGDClassifier

from clients.data.read import sources
from clients.data.split.pool import Pool
from clients.learners.encoders import FourierFeatures
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec

EPOCHS = 40
CLASSES = {"mnist": "1 vs 6", "digits": "0,1,2,3,4 vs 5,6,7,8,9"}


@cache  # or each of a baseline's local trainings would pay for them
def features(dataset: str, rows: int) -> tuple[Array, Array]:
    """Return FedGen's default features of some random rows, in float64, and their labels."""
    pool = Pool(data := sources.load(DataSpec(dataset)), CLASSES.get(dataset, "all"))
    chosen = np.random.default_rng(0).choice(pool.train, rows, replace=rows > len(pool.train))
    assert data.scaling
    encode = FourierFeatures(data.scaling, 4000, 1 / data.x[0].size, 0)
    return encode(data.x[chosen]).astype(np.float64), pool.y[chosen]


def _classifier(epochs: int) -> SGDClassifier:
    return SGDClassifier(
        alpha=1e-4,
        learning_rate="constant",
        eta0=0.01,
        fit_intercept=False,
        max_iter=epochs,
        tol=None,
    )


def fit_once(weights: Array, x: Array, y: Array) -> Array:
    """Train on a shard with one call of `fit`, which refuses a shard of one class."""
    if y.min() == y.max():  # without an intercept, (-x, other class) is the same example
        x, y = np.vstack([-x[:1], x[1:]]), np.append(1 - y[0], y[1:])
    trained: Array = _classifier(EPOCHS).fit(x, y, coef_init=weights.copy()).coef_[0]
    return trained


def fit_by_epoch(weights: Array, x: Array, y: Array) -> Array:
    """Train on a shard as the first paper's code does: one `partial_fit` for each epoch."""
    classifier = _classifier(1)
    classifier.coef_, classifier.intercept_ = weights[None].copy(), np.zeros(1)
    for _ in range(EPOCHS):
        classifier.partial_fit(x, y, classes=[0, 1])
    trained: Array = classifier.coef_[0]
    return trained


def shard(x: Array, y: Array, client: int, part: int, R: int, n: int = 100) -> tuple[Array, Array]:
    """Return a client's shard of rows that lie client after client."""
    rows = slice(client * n + part * n // R, client * n + (part + 1) * n // R)
    return x[rows], y[rows]


def federate(
    fit: Callable[[Array, Array, Array], Array], x: Array, y: Array, K: int, R: int
) -> Array:
    """Return the model of federated averaging over R disjoint shards."""
    weights = np.zeros(x.shape[1])
    for part in range(R):
        weights = np.mean([fit(weights, *shard(x, y, k, part, R)) for k in range(K)], axis=0)
    return weights
