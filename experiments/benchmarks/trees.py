"""`fedgen bench trees`: are the federation's trees as good as pooled ones, and at what cost?"""

import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

import fedgen_flwr
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from experiments.benchmarks.tables import Trial, trials_of
from fedgen_flwr.analysis.intervals import estimate

_BAGGED_ROUNDS = 50


def benchmark(table: str = "", keys: str = "", trials: int = 10) -> dict[str, float]:
    """Boosted trees with default keys, beside scikit-learn's on the same rows in one place."""
    if not table:
        raise InputError("Name a table, as in: table=bank.csv keys='label-column=y'")
    given: dict[str, Any] = {"dataset": Path(table), "model": "trees", "baselines": False}
    given |= dict(word.partition("=")[::2] for word in keys.split())
    with TemporaryDirectory() as folder, threadpool_limits(1):
        given |= {"output_dir": folder, "report": False, "progress": False, "nodes": 1}
        short: dict[str, Any] = given | {"R": 2}
        fedgen_flwr.run(**short)  # reads the table, and loads the compiled loops
        began = time.process_time()
        results = fedgen_flwr.run(trials=trials, **given)
        seconds, dealt = time.process_time() - began, list(trials_of(results))

        has_classes, began = bool(results.summary["classes"]), time.process_time()
        kind = HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor
        # Without a penalty, it diverges on classes of a few rows.
        model = kind(l2_regularization=float(has_classes), random_state=0)
        pooled = [t.risk(model.fit(t.x[t.train], t.y[t.train]).predict(t.x[t.held])) for t in dealt]
        pooled_seconds = time.process_time() - began
        ours = results.runs["population_risk"].to_numpy()
        figures = {
            "FedGen's risk": ours.mean(),
            "pooled scikit-learn's risk": float(np.mean(pooled)),
            "half of their difference's interval": estimate(ours - pooled).reach,
            "exchanges": results.summary["exchanges"],
            "times scikit-learn's CPU seconds": seconds / pooled_seconds,
        }
        if find_spec("xgboost") and len(results.summary["classes"]) == 2:
            bagged = [trial.risk(_bagged(trial)) for trial in dealt]
            figures["risk of bagging the clients' XGBoost trees"] = float(np.mean(bagged))
    return figures


def _bagged(trial: Trial) -> Array:
    """Predict as Flower's FedXgbBagging does: each round appends one tree of every client's own.

    The step is FedGen's divided by the number of clients, as in Flower's example.
    """
    import xgboost

    settings = {"objective": "binary:logistic", "max_depth": 7, "eta": 0.22 / len(trial.clients)}
    margins, whole = np.zeros(len(trial.y)), xgboost.DMatrix(trial.x)
    for _ in range(_BAGGED_ROUNDS):
        start = margins.copy()
        whole.set_base_margin(np.zeros(len(start)))
        for rows, *_ in trial.clients:
            own = xgboost.DMatrix(trial.x[rows], trial.y[rows], base_margin=start[rows])
            tree = xgboost.train(settings | {"base_score": 0.5, "nthread": 1}, own, 1)
            margins += tree.predict(whole, output_margin=True)
    return np.asarray(margins[trial.held] > 0, int)
