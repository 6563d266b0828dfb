"""What the second release stored and computed. No later change may move a figure.

Never regenerate tests/fixtures/format-2: commit 4d73da8 wrote it, and it stands for users' folders.
Its clinic.csv has all that later rules read differently: gaps, a rare category, copied rows, sites
of unequal size, and a positive class that comes first in the alphabet.
"""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedgen_flwr
from tests.support import ROOT, command, run

CLINIC = {"dataset": "clinic.csv", "label_column": "finding", "client_column": "site", "R": 3}
TIMELESS = CLINIC | {"drop_columns": "seen"}
SVM, LOGISTIC = TIMELESS | {"features": 40}, TIMELESS | {"model": "logistic"}
SETTINGS = {
    "svm": SVM | {"weights": "auto", "trials": 2},
    "logistic": LOGISTIC | {"R": 8, "unseen": "each"},
    "regression": TIMELESS | {"label_column": "age", "model": "linear", "error_tolerance": 15},
    "tuned": SVM | {"R": 8, "lr": [0.01, 0.1, 1], "tune": "lr", "trials": 2},
    "planned": SVM | {"held_out": "plan"},
    "checkpoint": SVM | {"held_out": "checkpoint", "R": 6},
    "drift": CLINIC | {"features": 40, "time_column": "seen"},
    "threshold": LOGISTIC | {"target_sensitivity": 0.8, "metrics": "auc,log-loss,balanced-error"},
    "personalised": LOGISTIC | {"personalise": "finetune", "unseen_clients": "west"},
    "never drawn": LOGISTIC | {"schedule": "epochs", "per_round": 1, "R": 2, "trials": 2},
    "methods": LOGISTIC | {"strategy": "fedavg,fednova,scaffold,fedprox,fedyogi"},
    "split": SVM | {"partition": "dirichlet-split", "K": 3, "class_weight": "balanced"},
    "mlp": TIMELESS | {"model": "mlp", "hidden": "8", "epochs": 2, "device": "cpu"},
}
STUDIES = {
    "svm": SVM | {"strategy": "fedavg,scaffold", "trials": 2},
    "logistic": LOGISTIC | {"R": 8, "target_sensitivity": 0.8},
}
TABLES = ("runs", "rounds", "certificates", "clients", "baselines", "candidates")


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def figures(results):
    """Return every column of numbers in a study's tables."""
    return {
        f"{name}/{column}": values.astype(float).round(7).tolist()
        for name in TABLES
        for column, values in getattr(results, name).select_dtypes("number").items()
    }


def assert_figures(found, stored):
    for column, values in stored.items():
        np.testing.assert_allclose(found[column], values, rtol=2e-4, atol=2e-5, err_msg=column)


@pytest.mark.usefixtures("smooth_networks")
@pytest.mark.parametrize("name", SETTINGS)
def test_the_second_releases_figures_have_not_moved(name, tmp_path):
    pinned = json.loads((tmp_path / "pinned.json").read_text())[name]
    assert_figures(figures(run(**SETTINGS[name], rules=2)), pinned)


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_a_stored_configuration_and_a_checkpoint_give_the_stored_figures(name):
    stored = figures(fedgen_flwr.load(name))
    shutil.copy(f"{name}/config.toml", "copy.toml")
    assert_figures(figures(run("copy.toml")), stored)
    assert_figures(figures(fedgen_flwr.resume(f"{name}-stopped", progress=False)), stored)
    assert fedgen_flwr.resume(name, trials=3, progress=False).report().exists()


@pytest.mark.parametrize("name", STUDIES)
def test_a_stored_model_predicts_as_it_did_and_so_does_its_export(name):
    stored, table = pd.read_csv(f"{name}-predictions.csv"), pd.read_csv("clinic.csv")
    found = pd.DataFrame(command("predict", name, "clinic.csv", "--json").json)
    pd.testing.assert_frame_equal(found[stored.columns], stored, atol=1e-5)

    assert command("export", name, "model.onnx").code == 0
    inputs = {column: table[column].to_numpy(float) for column in ("age", "marker")}
    inputs["pain"] = table["pain"].to_numpy(object)
    (scores,) = onnxruntime.InferenceSession("model.onnx").run(["output_scores"], inputs)
    np.testing.assert_allclose(scores[:, 1] - scores[:, 0], stored["score"], atol=1e-4)


def test_a_stored_measurement_of_another_app_opens():
    results = fedgen_flwr.load("app")
    stored = pd.read_csv("app/runs.csv")["population_risk"][0]
    assert results.means()["population_risk"][0] == pytest.approx(stored)
    assert results.report().exists()
    assert f"{stored:.0%}" in command("show", "app").out
