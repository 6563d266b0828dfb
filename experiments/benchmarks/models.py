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

KEYS: dict[str, Any] = {
    "model": "logistic,svm,mlp",
    "weight-decay": "0.00001,0.001,0.03",
    "tune": "weight-decay",
    "baselines": False,
}
_POOLED = {
    "logistic regression": LogisticRegression(max_iter=2000),
    "RBF SVM": SVC(),
    "MLP": MLPClassifier(random_state=0),
    "gradient boosting": HistGradientBoostingClassifier(random_state=0, early_stopping=False),
}


def benchmark(table: str = "", keys: str = "", trials: int = 5) -> dict[str, float]:
    """Three tuned federated classifiers, beside scikit-learn's on the same rows in one place."""
    if not table:
        raise InputError("Name a table, as in: table=bank.csv keys='label-column=y'")
    given: dict[str, Any] = KEYS | dict(word.partition("=")[::2] for word in keys.split())
    with TemporaryDirectory() as folder:
        results = fedgen_flwr.run(
            dataset=Path(table), trials=trials, output_dir=folder, report=False, **given
        )
        risks = results.runs.groupby("model", sort=False)["population_risk"].mean()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            pooled = {f"pooled {n}": pooled_risk(results, m) for n, m in _POOLED.items()}
    return {f"FedGen's {name}": risk for name, risk in risks.items()} | pooled
