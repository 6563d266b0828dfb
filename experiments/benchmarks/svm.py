"""`fedgen bench svm`."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from clients.learners.base import Batch
from clients.learners.gram import gram_matrix
from clients.learners.svm import SVM
from clients.protocol.arrays import Array, read_only
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training
from experiments.benchmarks import baselines

K = 10


def _jobs(model: Array, shards: Iterable[Shard]) -> Iterator[Job]:
    return (Job(model, shard, client, 100) for client, shard in enumerate(shards))


def _ours(x: Array, y: Array, R: int) -> Array:
    """Train as a node does. The shards' Gram matrices are computed within the time."""
    learner = SVM(
        Task((x.shape[1],), 2),
        Training(epochs=baselines.EPOCHS, batch_size=1, lr=0.01, weight_decay=1e-4, features=0),
    )
    pairs = np.column_stack([np.zeros(K, int), np.arange(K)])
    weights = np.zeros(x.shape[1], np.float32)
    for part in range(R):
        own = slice(part * 100 // R, (part + 1) * 100 // R)
        index = np.arange(100 * K).reshape(K, 100)[:, own].ravel()
        batch = Batch(
            models=read_only(weights[None]),
            table=x,
            index=index,
            y=y[index],
            edges=np.arange(K + 1) * (own.stop - own.start),
            grams=[gram_matrix(x, shard) for shard in index.reshape(K, -1)],
            seeds=K * part + np.arange(K),
            make_jobs=partial(_jobs, weights),
            pairs=pairs,
            rates=np.array([[0.01, 1.0]]),
        )
        weights = learner.train_batch(batch).mean(axis=0).astype(np.float32)
    return weights


def _timed(train: Callable[[], Array], repeats: int) -> tuple[float, Array]:
    weights, times = train(), []
    for _ in range(repeats):
        began = time.perf_counter()
        train()
        times.append(time.perf_counter() - began)
    return statistics.median(times), weights


def benchmark(dataset: str = "mnist", repeats: int = 7) -> dict[str, float]:
    """Training at K=10, n=100 against one SGDClassifier.fit per shard, on one thread."""
    x, y = baselines.features(dataset, 100 * K)
    figures: dict[str, float] = {}
    ratios = []
    with threadpool_limits(1):
        for R in (1, 5, 15):
            theirs, reference = _timed(
                partial(baselines.federate, baselines.fit_once, x, y, K, R), repeats
            )
            ours, weights = _timed(partial(_ours, read_only(x.astype(np.float32)), y, R), repeats)
            ratios.append(theirs / ours)
            figures |= {
                f"R={R} scikit-learn ms": 1000 * theirs,
                f"R={R} FedGen ms": 1000 * ours,
                f"R={R} speed-up": ratios[-1],
                f"R={R} correlation of the two models": float(
                    np.corrcoef(reference, weights)[0, 1]
                ),
            }
    return figures | {"speed-up": statistics.geometric_mean(ratios)}
