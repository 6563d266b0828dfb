"""`fedgen bench tables`: do the default keys learn as well as a plain pooled model?"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

import fedgen_flwr
from clients.data.read import sources
from clients.data.split.dealing import ClientRows, deal_rows
from clients.data.split.pool import Pool
from clients.learners.encoders import Standardise
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError


@dataclass(frozen=True)
class Trial:
    """A trial's rows as FedGen dealt them: raw inputs, labels, and the clients' rows."""

    x: Array
    y: Array
    scaling: Scaling
    clients: list[ClientRows]
    weights: tuple[int, ...] | None

    @property
    def train(self) -> Array:
        """All clients' training rows."""
        return np.concatenate([client.train for client in self.clients])

    @property
    def held(self) -> Array:
        """All clients' held-out rows."""
        return np.concatenate([client.held for client in self.clients])

    def risk(self, predicted: Array) -> float:
        """Return the population risk of predictions for the held-out rows."""
        true, losses = self.y[self.held], np.zeros(len(self.y))
        losses[self.held] = (predicted - true) ** 2 if true.dtype.kind == "f" else predicted != true
        return float(
            np.average([losses[c.held].mean() for c in self.clients], weights=self.weights)
        )


def trials_of(results: fedgen_flwr.Results) -> Iterator[Trial]:
    """Deal a study's rows again."""
    if results.config["group-column"]:
        raise InputError("This benchmark compares rows. Leave group-column out.")
    for run in results.runs.drop_duplicates("trial")["run"]:
        card = results.card(run)
        dealt = card.trained_on[-1]
        pool = Pool(sources.load(card.data), card.data.classes)
        rows, deal = pool.rows(card.schema), deal_rows(pool, dealt.deal, dealt.trial)
        clients = [deal(name, n) for name, n in zip(dealt.clients, dealt.rows, strict=True)]
        weights = dealt.rows if results.config["weights"] == "size" else None
        yield Trial(rows.x, rows.y, card.task.scaling, clients, weights)


def pooled_risk(results: fedgen_flwr.Results, model: Any = None) -> float:
    """Return a scikit-learn model's risk on the very rows of the trials; by default a linear's."""
    if model is None:
        model = (
            LogisticRegression(max_iter=2000) if results.summary["classes"] else LinearRegression()
        )
    risks = []
    for trial in trials_of(results):
        x = Standardise(trial.scaling)(trial.x).astype(float)
        risks.append(
            trial.risk(model.fit(x[trial.train], trial.y[trial.train]).predict(x[trial.held]))
        )
    return float(np.mean(risks))


def benchmark(table: str = "", keys: str = "", trials: int = 5) -> dict[str, float]:
    """FedGen's defaults on a table, beside pooled logistic or linear regression."""
    if not table:
        raise InputError("Name a table, as in: table=bank.csv keys='label-column=y'")
    given: dict[str, Any] = dict(word.partition("=")[::2] for word in keys.split())
    with TemporaryDirectory() as folder:
        results = fedgen_flwr.run(
            dataset=Path(table), trials=trials, output_dir=folder, report=False, **given
        )
        means = results.means().iloc[0]
        return {
            "FedGen's risk": means["population_risk"],
            "half of its interval": results.sweep.estimate("population_risk").reach,
            "pooled scikit-learn's risk": pooled_risk(results),
            "a constant guess's risk": means["guess_risk"],
        }
