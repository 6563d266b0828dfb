"""The algorithm of `model=trees`: gradient boosting on the clients' summed histograms."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from clients.learners.base import are_true, standardised
from clients.learners.trees import forest
from clients.learners.trees.layout import GAIN, LEAF
from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Task, Update

_FEWEST_IN_A_LEAF = 10
_SHARE_OF_INPUTS, _FEWEST_INPUTS = 0.5, 3
"""Each level chooses its splits among a random part of the features."""
_FIRST_DEPTH, _TREES_PER_LEVEL = 3, 5
"""Trees start at this depth, and become a level deeper after every so many."""
_RISE = 3
"""The factor by which the step size grows from the first tree to the last."""
_LEAST_PENALTY = 1e-3
_STEP = 2.0**-20
"""Gradients are multiples of this. Their sums are then exact, however the rows are divided."""


class _Level(NamedTuple):
    """A level of a tree that is split in this round, on some features.

    Attributes:
        inputs, starts, are_sets: The features' numbers, where their bins start, and which are
            categories.
    """

    tree: int
    level: int
    inputs: Array
    starts: Array
    are_sets: Array


@dataclass(frozen=True)
class Boosting(Algorithm):
    """Newton boosting (Friedman 2001; Chen and Guestrin 2016), with one tree finished each round.

    Clients send, for each node and bin, the sums of the loss's gradients g and curvatures h. The
    server takes the split with the largest G²/(H + weight_decay), summed over both children, and a
    leaf is -lr G/(H + weight_decay). So the forest is that of the pooled rows.

    A level needs an exchange. So `depth` trees grow at once, each a level behind the one before,
    all under the current gradients. Round r finishes tree r.

    Fifty trees must do the work of a hundred. So the early ones are shallow and take small steps,
    which suits smooth trends. The step rises threefold over the rounds, with `lr` in the middle.
    """

    lr: float = 0.22
    weight_decay: float = 1.0
    depth: int = 7
    rounds: int = 50
    seed: int = 0
    trains = False
    sends_model = False
    all_rows = True

    def finish(self, job: Job, trained: Array) -> Update:
        from clients.learners.trees.loops import add_rows  # Numba is slow to import

        trees, bins = forest.as_forest(job.model, job.task, self.depth), job.shard.x
        terms = _terms(forest.forest_outputs(trees, bins), job)
        if job.groups is not None:  # a person counts as at most two rows, so a leaf has five people
            terms[..., 2] = _on_steps(np.repeat(np.minimum(2 / job.groups, 1), job.groups))
        terms /= job.client_rows
        sent = {}
        for own in _levels(self, job.round, job.task):
            sums = np.zeros((len(terms), 1 << own.level, own.starts[-1], 3))
            sent[f"tree {own.tree + 1 - job.round}"] = sums
            add_rows(trees[own.tree], own.level, own.inputs, own.starts, bins, terms, sums)
        return Update(None, send=sent)

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        from clients.learners.trees.loops import split_level

        model, penalty = round.model.copy(), max(self.weight_decay, _LEAST_PENALTY)
        trees = forest.as_forest(model, round.task, self.depth)
        lr = self.lr * _RISE ** ((round.number - 0.5) / self.rounds - 0.5)
        for tree, level, inputs, starts, are_sets in _levels(self, round.number, round.task):
            sums = _on_steps(round.means[f"tree {tree + 1 - round.number}"], times=round.rows)
            nodes = trees[tree, :, :, 1 << level : 2 << level]
            children = split_level(
                sums, inputs, starts, are_sets, penalty, _FEWEST_IN_A_LEAF, nodes
            )
            if tree == round.number - 1:
                leaves = -lr * children[..., 0] / (children[..., 1] + penalty)
                if tree == 0:
                    leaves += _start(children.sum(axis=1), round.task, lr)[:, None]
                below = 1 << (self.depth - 1 - level)  # rows go right through the unused levels
                trees[tree, :, LEAF, below - 1 :: below] = leaves
                trees[tree, 0, GAIN, 0] = 1
        return model, state


def _start(totals: Array, task: Task, lr: float) -> Array:
    """Return what makes the first tree start from the best constant, and not from 0."""
    gradient, curvature = totals[:, 0], totals[:, 1]
    best = step = -gradient / curvature
    if task.classes:
        even = 1 / task.classes
        shares = (even + step * even * (1 - even)).clip(1e-6, 1 - 1e-6)
        best = special.logit(shares) if task.classes == 2 else np.log(shares)
    return np.asarray(best - lr * step)


@lru_cache(maxsize=16)
def _levels(boosting: Boosting, round_: int, task: Task) -> list[_Level]:
    """Return what grows in a round. Clients and server draw the same inputs from the seed."""
    rng, features = np.random.default_rng([boosting.seed, round_]), forest.features_of(task)
    bins = np.array([feature.bins for feature in features])
    are_sets = np.array([feature.categories > 0 for feature in features])
    usable, levels = np.flatnonzero(bins), []
    count = max(math.ceil(_SHARE_OF_INPUTS * len(usable)), _FEWEST_INPUTS)
    for tree in range(round_ - 1, min(round_ - 1 + boosting.depth, boosting.rounds)):
        depth = min(boosting.depth, tree + 1, _FIRST_DEPTH + tree // _TREES_PER_LEVEL)
        if (level := depth - 1 - (tree + 1 - round_)) >= 0:
            inputs = np.sort(rng.permutation(usable)[:count])
            levels.append(
                _Level(tree, level, inputs, np.cumsum([0, *bins[inputs]]), are_sets[inputs])
            )
    return levels


def _terms(outputs: Array, job: Job) -> Array:
    """Return [outputs, rows, 3]: the loss's first and second derivative by each output, and 1."""
    task, labels = job.task, job.shard.y
    if not task.classes:
        gradients = outputs - standardised(labels[:, None], task.label_scaling)
        curvatures = np.ones_like(outputs)
    else:
        chances = special.expit(outputs) if task.classes == 2 else special.softmax(outputs, axis=1)
        is_true = are_true(labels, outputs.shape[1])
        gradients, curvatures = chances - is_true, chances * (1 - chances)
    weights = job.row_weights
    terms = [gradients.T * weights, curvatures.T * weights, np.ones(outputs.T.shape)]
    return _on_steps(np.stack(terms, axis=2))


def _on_steps(values: Array, times: int = 1) -> Array:
    """Return `times` the values, rounded to multiples of `_STEP`."""
    steps = np.multiply(values, times / _STEP, order="C")
    np.rint(steps, out=steps)
    steps *= _STEP
    return np.asarray(steps)
