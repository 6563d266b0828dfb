"""A model of the user's own family, against scikit-learn."""

import subprocess
import sys

import numpy as np
from sklearn.naive_bayes import GaussianNB

from tests.fedgen_flwr.algorithms.test_methods import dealt
from tests.support import HOSPITALS, ROOT, patients, run

MODEL = "examples.naive_bayes:NaiveBayes"


def test_it_is_the_fit_of_the_pooled_rows_and_the_report_names_it(tmp_path):
    patients().to_csv(path := tmp_path / "patients.csv", index=False)
    results = run(dataset=path, model=MODEL, R=1, report=True, **HOSPITALS)
    card, _, x, y, rows_of = dealt(results)
    clients = zip(card.trained_on[0].clients, card.trained_on[0].rows, strict=True)
    trained = np.concatenate([rows_of(*client).train for client in clients])
    pooled = GaussianNB(var_smoothing=0).fit(x[trained], y[trained])
    share, mean, variance = results.model().parameters.reshape(3, 2, -1)
    np.testing.assert_allclose(share[:, 0], pooled.class_prior_, atol=1e-6)
    np.testing.assert_allclose(mean, pooled.theta_, atol=1e-5)
    np.testing.assert_allclose(variance, pooled.var_, atol=1e-5)
    assert results.runs["population_risk"][0] < 0.25
    assert "naive Bayes classifier" in (results.path / "report.html").read_text("utf-8")


def test_it_runs_without_pytorch():
    code = (
        "import sys; import fedgen_flwr;"
        f"fedgen_flwr.run(model={MODEL!r}, progress=False, report=False);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
