"""Made-up federations whose truth is known, and random combinations of keys to run on them."""

import os
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedgen_flwr import InputError, RunError
from tests.support import run

COMBINATIONS = range(int(os.environ.get("FEDGEN_COMBINATIONS", "10")))
"""The seeds to try. `make test-properties` tries 500."""

NO_DATE = "1900-01-01"
BANDS = ["<25", "≥30 kg/m²", "no\u00a0reply", unicodedata.normalize("NFD", "Café")]
_LABELS = [("no", "yes"), ("normal", "cancer"), (0, 1), ("stayed", "left")]


def pick(rng, *options):
    return options[rng.integers(len(options))]


@dataclass(frozen=True)
class Federation:
    """Sites that differ in size, in their boundary and in their labels' noise.

    Attributes:
        offset: How far the boundary lies from the middle, which makes one class rare.
        copies: Up to how often a row is in the table.
        visits: How many nearly equal rows each patient has.
    """

    sizes: dict[str, int]
    angles: np.ndarray
    noise: np.ndarray
    offset: float
    labels: tuple
    copies: int
    visits: int

    @classmethod
    def random(cls, rng):
        count = pick(rng, 2, 3, 5, 10)
        sizes = np.exp(rng.uniform(np.log(60), np.log(pick(rng, 200, 1500)), count)).astype(int)
        # Where the largest site is also the hardest, it matters how much each site counts.
        noise = np.where(sizes == sizes.max(), pick(rng, 0.02, 0.35), 0.02)
        return cls(
            sizes={f"site {number}": size for number, size in enumerate(sizes)},
            angles=rng.uniform(0, pick(rng, 0, 1, np.pi), count),
            noise=noise,
            offset=pick(rng, 0, 0, 1.8),
            labels=pick(rng, *_LABELS),
            copies=pick(rng, 1, 1, 1, 6),
            visits=pick(rng, *[1] * 5, 5),
        )

    def rows(self, rng, site, count):
        """Draw independent rows of one site."""
        at = list(self.sizes).index(site)
        x, band = rng.normal(size=(count, 6)).round(3), rng.integers(len(BANDS), size=count)
        days, gaps = rng.integers(18000, 19000, count), rng.random((2, count)) < 0.1
        score = x[:, :2] @ [np.cos(self.angles[at]), np.sin(self.angles[at])]
        score += 0.5 * (band == 1) + 0.5 * gaps[0] - self.offset
        positive = (score > 0) ^ (rng.random(count) < self.noise[at])
        table = pd.DataFrame(x).add_prefix("x")
        return table.assign(
            x5=table["x5"].mask(gaps[0]),
            band=np.array(BANDS)[band],
            seen=np.where(gaps[1], NO_DATE, days.astype("datetime64[D]").astype(str)),
            site=site,
            outcome=np.array(self.labels)[positive.astype(int)],
        )

    def table(self, rng):
        """Draw the table that a user would hand over."""
        table = pd.concat([self.rows(rng, *site) for site in self.sizes.items()], ignore_index=True)
        if self.visits > 1:
            table = table.assign(patient=table.index).loc[table.index.repeat(self.visits)]
            table["x4"] += rng.normal(0, 0.01, len(table)).round(4)
        table = table.iloc[
            np.repeat(range(len(table)), rng.integers(self.copies, size=len(table)) + 1)
        ]
        return table.sample(frac=1, random_state=rng).reset_index(drop=True)

    def keys(self, rng):
        """Return the keys that read a table of it."""
        keys = {"dataset": self.table(rng), "label_column": "outcome", "client_column": "site"}
        if self.visits > 1:
            keys[pick(rng, "drop_columns", "group_column")] = "patient"
        return keys | {"missing": f"seen={NO_DATE}", "nodes": 1}


LINEAR_MODELS = ({"model": "logistic"}, {"features": 0}, {"features": 150, "gamma": 1.0})
TREES = {"model": "trees", "depth": 3}
MLP = {"model": "mlp", "hidden": "32", "device": "cpu"}


FAULTS = ("dropout", "slow", "flip-labels", "opposite")
PROGRAMMED = (
    {"strategy": "examples.power_of_choice:PowerOfChoice", "schedule": "epochs", "per_round": 1},
    {"strategy": "flwr.serverapp.strategy:FedMedian"},
)


def random_keys(rng, *models):
    """Combine keys at random. A new feature adds its own choice here."""
    choices = (
        pick(rng, *(models or LINEAR_MODELS)),
        {"R": pick(rng, 1, 2, 5), "seed": int(rng.integers(1000)), "baselines": False},
        pick(rng, {}, {}, {"weights": "uniform"}, {"weights": "size"}),
        pick(rng, {}, {}, {}, {"n": 20}, {"K": 2}, {"partition": "unequal", "K": 3}),
        pick(rng, {}, {}, {"held_out": 0.5}, {"held_out": "plan"}, {"held_out": "checkpoint"}),
        pick(rng, {}, {}, {"passes": 4}, {"schedule": "epochs", "per_round": 1}, {"per_round": 2}),
        pick(rng, {}, {}, {"strategy": pick(rng, "fedprox", "scaffold", "fednova", "median")}),
        pick(rng, {}, {}, {}, {"unseen": 1}),
        pick(rng, {}, {}, {}, {"class_weight": "balanced"}, {"target_sensitivity": 0.8}),
        pick(rng, {}, {}, {}, {"update_noise": 0.02, "clip": 2.0}),
        pick(rng, {}, {}, {}, {"secure_sums": True}, {"min_count": 5}),
        pick(rng, {}, {}, {}, {"fault": pick(rng, *FAULTS), "faulty": 0.5}),
        pick(rng, *[{}] * 6, *PROGRAMMED),
    )
    return {key: value for choice in choices for key, value in choice.items()}


def first_that_runs(draw_keys):
    """Return keys and their results. Keys that are refused, or train no one, are drawn again."""
    for _ in range(50):
        keys = draw_keys()
        try:
            return keys, run(**keys)
        except InputError as error:
            refusal = error
        except RunError as error:
            if "no client took part" not in str(error):
                raise
            refusal = error
    raise refusal
