"""`fedgen bench tables`: do the default keys learn as well as a plain pooled model?"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

import fedgen_flwr
from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.encoders import Standardise
from clients.protocol.errors import InputError


def pooled_risk(results: fedgen_flwr.Results, model: Any = None) -> float:
    """Return a scikit-learn model's risk on the very rows of the trials; by default a linear's."""
    if model is None:
        model = (
            LogisticRegression(max_iter=2000) if results.summary["classes"] else LinearRegression()
        )
    risks = []
    for run in results.runs.drop_duplicates("trial")["run"]:
        card = results.model(run).card
        dealt = card.trained_on[-1]
        pool = Pool(sources.load(card.data), card.data.classes)
        rows = pool.rows(card.schema)
        x = Standardise(card.task.scaling)(rows.x).astype(float)
        deal = deal_rows(pool, dealt.deal, dealt.trial)
        clients = [deal(name, n) for name, n in zip(dealt.clients, dealt.rows, strict=True)]
        train, held, _ = (np.concatenate(part) for part in zip(*clients, strict=True))
        predicted = np.zeros_like(rows.y)
        predicted[held] = model.fit(x[train], rows.y[train]).predict(x[held])
        losses = predicted != rows.y if card.task.classes else (predicted - rows.y) ** 2
        weights = dealt.rows if results.config["weights"] == "size" else None
        risks.append(np.average([losses[c.held].mean() for c in clients], weights=weights))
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
