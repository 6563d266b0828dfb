"""Made-up federations whose truth is known, and a model's true figures in them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

from fedgen_flwr.model.predicting import Predictor

FRESH_ROWS = 3000
SLOPES = np.array([1.2, -0.8, 0.5, 0.0])


@dataclass(frozen=True)
class World:
    """Sites of these `sizes`, whose log odds or means lie `spread` apart.

    With `visits`, a size counts patients, each with a level of their own. With `skewed`, a site
    blurs its labels by a log-normal factor, so that a few sites have far higher errors.
    """

    sizes: tuple[int, ...] = (670,)
    classes: int = 2
    level: float = 0.0
    spread: float = 0.0
    visits: int = 1
    skewed: bool = False

    def sites(self, rng, count):
        """Return each site's level, and the factor of its signal."""
        signals = 6 / rng.lognormal(0, 0.8, count) if self.skewed else np.ones(count)
        return np.column_stack([self.level + self.spread * rng.normal(size=count), signals])

    def rows(self, rng, sites):
        """Return inputs for rows at these sites, and each one's label's chances or its mean."""
        x = rng.normal(size=(len(sites), len(SLOPES))).round(3)
        own = rng.normal(size=len(sites)) * (self.visits > 1)
        return x, own, self.expected(x, own, sites)

    def expected(self, x, own, sites):
        score = sites[:, 1] * (x @ SLOPES + sites[:, 0] + own)
        if self.classes == 3:
            return special.softmax(np.column_stack([score, 0 * score, x[:, 1] - 1]), axis=1)
        return (
            np.column_stack([special.expit(-score), special.expit(score)])
            if self.classes
            else score
        )

    def table(self, rng, sites):
        site = np.repeat(np.arange(len(self.sizes)), self.sizes)
        x, own, _ = self.rows(rng, sites[site])
        patient = np.repeat(np.arange(len(site)), rng.integers(1, self.visits + 1, len(site)))
        x, site = x[patient], site[patient]
        if self.visits > 1:  # only the last input changes between visits
            x[:, -1] = rng.normal(size=len(x)).round(3)
        expected = self.expected(x, own[patient], sites[site])
        if self.classes:
            y = (rng.random((len(x), 1)) > expected.cumsum(axis=1)).sum(axis=1)
        else:
            y = expected + rng.standard_t(8, len(x)) * np.sqrt(6 / 8)
        table = pd.DataFrame(x, columns=[*"abcd"]).assign(y=y)
        if len(self.sizes) > 1:
            table["site"] = [f"site {number:03d}" for number in site]
        return (
            table.assign(patient=[f"p{number}" for number in patient]) if self.visits > 1 else table
        )


def outputs_of(model, x):
    """Return a saved model's outputs, with the classes in the order of their numbers."""
    classes = np.array(model.card.schema.classes or [0], int)
    return Predictor(model).outputs(x)[:, np.argsort(classes)].astype(float)


def true_figures(outputs, expected, weights, threshold=None):
    """Return a model's figures on fresh rows, averaged over their labels' chances."""
    weights = weights / weights.sum()
    if expected.ndim == 1:
        gaps = outputs[:, 0] - expected
        return {"risk": weights @ gaps**2 + 1}
    said, mass = outputs.argmax(axis=1), weights[:, None] * expected
    is_said = said[:, None] == np.arange(outputs.shape[1])
    rates = (mass * is_said).sum(axis=0) / mass.sum(axis=0)
    chances = special.softmax(outputs, axis=1)
    figures = {"risk": 1 - (mass * is_said).sum(), "balanced_error": 1 - rates.mean()}
    figures["log_loss"] = -(mass * special.log_softmax(outputs, axis=1)).sum()
    if outputs.shape[1] > 2:
        areas = [area(chances[:, at], own, weights - own) for at, own in enumerate(mass.T)]
        return figures | {"auc": np.mean(areas)}
    (negative, positive), score, chance = mass.T, outputs[:, 1] - outputs[:, 0], chances[:, 1]
    bins = np.minimum(10 * chance, 9).astype(int)
    if threshold is not None:
        figures["sensitivity_at_threshold"] = positive @ (score >= threshold) / positive.sum()
        figures["specificity_at_threshold"] = negative @ (score < threshold) / negative.sum()
    return figures | {
        "specificity": rates[0],
        "sensitivity": rates[1],
        "auc": area(score, positive, negative),
        "brier": positive @ (1 - chance) ** 2 + negative @ chance**2,
        "observed_over_expected": positive.sum() / (weights @ chance),
        "calibration_slope": slope(score, positive, weights),
        "calibration": np.abs(np.bincount(bins, positive - weights * chance)).sum(),
    }


def area(scores, positive, negative):
    order = np.argsort(scores)
    below = negative[order].cumsum() - negative[order] / 2
    return positive[order] @ below / (positive.sum() * negative.sum())


def slope(scores, positive, weights):
    x = np.column_stack([np.ones(len(scores)), (scores - scores.mean()) / scores.std()])
    line = optimize.root(lambda line: (weights * special.expit(x @ line) - positive) @ x, [0, 0.5])
    return line.x[1] / scores.std()
