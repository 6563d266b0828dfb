from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import SGDClassifier
from sklearn.metrics.pairwise import rbf_kernel

from clients.learners.base import NORMALISED_MARGIN, Batch
from clients.learners.encoders import FourierFeatures
from clients.learners.gram import gram_matrix
from clients.learners.hinge import shuffled_epochs
from clients.learners.svm import SVM
from clients.protocol.arrays import read_only
from clients.protocol.data import Scaling
from clients.protocol.job import Job, Shard
from clients.protocol.model import Task, Training
from tests import reference

plain_training = partial(Training, features=0, batch_size=1, lr=0.01, init="zeros")


def problem(seed, rows, width, classes):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, width)) / np.sqrt(width)).astype(np.float32)
    return rng, read_only(x), read_only(rng.integers(classes, size=rows))


def batches_of(seed, rows, training):
    order, stops = shuffled_epochs(seed, rows, training.epochs, training.batch_size)
    return np.split(order, stops[:-1])


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(1, 30),
    width=st.sampled_from([1, 3, 40]),
    classes=st.sampled_from([2, 4]),
    dual=st.booleans(),
    offset_size=st.sampled_from([0, 0.2]),
    sharpness=st.sampled_from([0.0, 0.37]),
    training=st.builds(
        plain_training,
        epochs=st.integers(1, 12),
        batch_size=st.sampled_from([1, 4, 50]),
        lr=st.sampled_from([0.013, 0.31, 1.1]),
        weight_decay=st.sampled_from([0.0, 1e-4, 0.4]),
        proximal=st.sampled_from([0.0, 0.3]),
        radius=st.sampled_from([0.0, 0.05, 1.7]),
        intercept=st.booleans(),
    ),
)
def test_both_loops_equal_the_plain_one(
    seed, rows, width, classes, dual, offset_size, sharpness, training
):
    rng, x, y = problem(seed, rows, width, classes)
    learner = SVM(Task((width,), classes), training)
    learner._gram_pays = lambda *_: dual
    start = rng.normal(size=learner.layout.size).astype(np.float32)
    offset = (offset_size * rng.normal(size=len(start)) / np.sqrt(width)).astype(np.float32)
    job = Job(start.copy(), Shard(x, y), seed, rows, lr=training.lr, proximal=training.proximal)
    job.gradient_offset, job.sharpness = offset if offset_size else None, sharpness
    (fast,) = learner.train([job])

    machines = 1 if classes == 2 else classes
    options = {
        k: getattr(training, k) for k in ("lr", "weight_decay", "proximal", "radius", "intercept")
    }
    for machine in range(machines):
        own = slice(machine * width, (machine + 1) * width)
        b0 = float(start[machines * width + machine]) if training.intercept else 0.0
        offsets = (
            offset[own],
            float(offset[machines * width + machine]) if training.intercept else 0,
        )
        options |= {"offset": offsets, "sharpness": sharpness}
        signs = np.where(y == (1 if classes == 2 else machine), 1.0, -1.0)
        w, b = reference.hinge_sgd(
            start[own], b0, x, signs, batches_of(seed, rows, training), **options
        )
        np.testing.assert_allclose(fast[own], w, atol=2e-5, rtol=1e-5)
        if training.intercept:
            assert fast[machines * width + machine] == pytest.approx(b, abs=1e-6)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("weight_decay", [0.0, 0.01])
@pytest.mark.parametrize("classes", [2, 3])
def test_it_equals_scikit_learn_in_the_same_order(intercept, weight_decay, classes):
    _, x, y = problem(1, 25, 200, classes)
    training = plain_training(lr=0.07, weight_decay=weight_decay, intercept=intercept, steps=500)
    learner = SVM(Task((200,), classes), training)
    steps = [np.array([row]) for row in range(25)] * 20
    (ours,) = learner.train(
        [Job(np.zeros(learner.layout.size, np.float32), Shard(x, y), 0, 25, steps, lr=0.07)]
    )
    theirs = SGDClassifier(
        alpha=weight_decay,
        learning_rate="constant",
        eta0=0.07,
        fit_intercept=intercept,
        max_iter=20,
        tol=None,
        shuffle=False,
    ).fit(x.astype(float), y)
    expected = np.concatenate([theirs.coef_.ravel(), theirs.intercept_ if intercept else []])
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_compiled_batch_equals_its_jobs_and_reads_no_other_row():
    rng, x, y = problem(2, 30, 600, 2)
    learner = SVM(Task((600,), 2), plain_training(epochs=9, lr=0.3, intercept=True))
    index, edges = rng.permutation(30)[:17], np.array([0, 5, 17])
    table = np.full_like(x, np.nan)
    table[index] = x[index]
    grams = [x[part] @ x[part].T for part in np.split(index, [5])]
    starts = read_only(rng.normal(size=(2, 601)).astype(np.float32))
    pairs, rates = np.array([[0, 0], [1, 0], [1, 1]]), np.array([[0.3, 1.0], [0.2, 0.5]])

    def jobs(shards):
        for (model, number), shard in zip(pairs, shards, strict=True):
            yield Job(starts[model], shard, 11 + number, 30, None, 0, *rates[model])

    seeds = np.array([11, 12])
    batch = Batch(
        starts, rates, read_only(table), index, y[index], edges, grams, seeds, pairs, jobs
    )
    together = learner.train_batch(batch)
    assert np.isfinite(together).all()
    np.testing.assert_array_equal(together, list(learner.train(batch.jobs())))
    sums = learner.sum_trained(batch, np.array([2.0, 3.0, 5.0]))
    np.testing.assert_allclose(sums, [[2, 0, 0], [0, 3, 5]] @ together, rtol=1e-12)

    batch.prepared = list(batch.jobs())
    batch.prepared[1].gradient_offset, batch.prepared[2].proximal = rng.normal(size=601) / 50, 0.4
    shards = [job.shard for job in batch.prepared]
    copied = [
        replace(j, shard=Shard(s.x, s.y, s.gram))
        for j, s in zip(batch.prepared, shards, strict=True)
    ]
    changed = learner.train_batch(batch)
    assert (changed != together).any(axis=1).tolist() == [False, True, True]
    np.testing.assert_array_equal(changed, list(learner.train(copied)))


@pytest.mark.parametrize("width", [1, 37, 4000])
def test_a_shards_gram_matrix_is_to_the_bit_a_block_of_its_clients(width):
    rng, x, _ = problem(4, 60, width, 2)
    rows = rng.permutation(60)[:41]
    whole = gram_matrix(x, rows)
    np.testing.assert_allclose(whole, x[rows].astype(float) @ x[rows].T, atol=2e-6)
    for size in range(1, 15):
        shard = rng.choice(41, size, replace=False)
        np.testing.assert_array_equal(gram_matrix(x, rows[shard]), whole[np.ix_(shard, shard)])


def test_every_order_of_an_epoch_is_equally_likely():
    order, _ = shuffled_epochs(5, 3, 12_000, 1)
    orders, counts = np.unique(order.reshape(-1, 3), axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert len(counts) == 6
    assert np.abs(counts - 2000).max() < 4 * np.sqrt(2000)


def test_features_approximate_the_rbf_kernel():
    x = np.random.default_rng(0).normal(3, 2, (20, 5))
    features = FourierFeatures(Scaling((3.0,), (2.0,)), 40_000, 0.2, seed=0)(x)
    np.testing.assert_allclose(features @ features.T, rbf_kernel((x - 3) / 2, gamma=0.2), atol=0.03)


def test_scores_count_a_tie_as_an_error_and_apply_the_margin():
    learner = SVM(Task((1,), 2), plain_training(margin=0.25))
    x, y = np.float32([[0], [0.25], [2], [2]]), np.array([1, 1, 1, 0])
    scores = learner.score(np.float32([[1]]), x, y)
    assert scores["risk"].tolist() == [[True, False, False, True]]
    assert scores["margin_loss"].tolist() == [[True, True, False, True]]
    assert scores["loss"].tolist() == [[1, 0.75, 0, 3]]


@pytest.mark.parametrize("runs", [1, 9])
@pytest.mark.parametrize("index", [[7], [3, 4, 5], [3, 5, 4, 6], [9, 2, 2, 11, 0]])
def test_rows_scored_in_place_have_the_hinge_loss_and_the_margins_of_the_formula(runs, index):
    rng, table, y = problem(5, 12, 37, 2)
    models, index = np.float32(rng.normal(size=(runs, 38))), np.array(index)
    x = np.column_stack([table[index], np.ones(len(index))])
    margins = models @ x.T * (2 * y[index] - 1)
    lengths = np.outer(np.linalg.norm(models, axis=1), np.linalg.norm(x, axis=1))
    learner = SVM(Task((37,), 2), plain_training(intercept=True))
    scores = learner.score_in_place(models, table, index, y[index])
    np.testing.assert_array_equal(scores["risk"], margins <= 0)
    np.testing.assert_allclose(scores["loss"], np.maximum(0, 1 - margins), atol=1e-6)
    np.testing.assert_allclose(scores[NORMALISED_MARGIN], margins / lengths, atol=1e-6)


def test_a_margin_within_rounding_of_zero_gets_its_true_sign():
    rng, x, _ = problem(3, 400, 4000, 2)
    w = rng.normal(size=4000)
    x = (x - np.outer(x @ w, w) / (w @ w)).astype(np.float32)
    models = w.astype(np.float32)[None]
    learner, y, index = (
        SVM(Task((4000,), 2), plain_training()),
        np.ones(400, int),
        rng.permutation(400),
    )
    wrong = models.astype(float) @ x.T.astype(float) <= 0
    np.testing.assert_array_equal(learner.score(models, x, y)["risk"], wrong)
    in_place = learner.score_in_place(models, x, index, y)
    np.testing.assert_array_equal(in_place["risk"], wrong[:, index])
