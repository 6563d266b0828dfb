"""`fedgen bench models`: does the best tuned federated model match the best pooled one?"""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import fedgen_flwr
from clients.protocol.errors import InputError
from experiments.benchmarks.tables import pooled_risk

_TUNED: dict[str, dict[str, Any]] = {
    "logistic": {"weight-decay": "0.0001,0.003,0.03,0.1", "tune": "weight-decay"},
    "svm": {
        "schedule": "epochs",
        "R": 20,
        "weight-decay": "0.00001,0.001,0.01",
        "tune": "weight-decay",
    },
    "mlp": {
        "schedule": "epochs",
        "R": 60,
        "lr": "0.03,0.3",
        "lr-decay": 0.98,
        "weight-decay": 0.0003,
        "tune": "lr",
    },
}
_POOLED = {
    "logistic regression": LogisticRegression(max_iter=2000),
    "RBF SVM": SVC(),
    "MLP": MLPClassifier(random_state=0),
    # Without a penalty, boosting diverges on classes of a few rows.
    "gradient boosting": HistGradientBoostingClassifier(
        l2_regularization=1.0, early_stopping=False, random_state=0
    ),
}


def benchmark(table: str = "", keys: str = "", trials: int = 5) -> dict[str, float]:
    """Three tuned federated classifiers, beside scikit-learn's on the same rows in one place."""
    if not table:
        raise InputError("Name a table, as in: table=bank.csv keys='label-column=y'")
    given: dict[str, Any] = {"dataset": Path(table), "trials": trials, "baselines": False}
    given |= dict(word.partition("=")[::2] for word in keys.split())
    figures = {}
    with TemporaryDirectory() as folder:
        for model, tuned in _TUNED.items():
            results = fedgen_flwr.run(model=model, output_dir=folder, report=False, **tuned | given)
            figures[f"FedGen's {model}"] = results.runs["population_risk"].mean()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for name, estimator in _POOLED.items():  # the three studies have the same rows
                figures[f"pooled {name}"] = pooled_risk(results, estimator)
    return figures
