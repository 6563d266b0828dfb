"""Figures of a study with each feature. A change of the code's design may move none of them.

After a deliberate change of a default, write them anew with FEDGEN_PIN=1, and say in the changelog
which have moved.
"""

import json
import os

import numpy as np
import pytest

import fedgen_flwr
from clients.protection.records import Records
from examples.measure_app.digits_app import server_app
from tests.fedgen_flwr.flower.test_measured import serve
from tests.support import DECLARED, HOSPITALS, ROOT, SMALL, on_grid, patients, run, site_grid
from tests.wards import AT_SITES, DEFAULT, with_one_alone

PINNED = ROOT / "tests/fixtures/pinned-features"
TABLES = ("runs", "rounds", "certificates", "clients", "baselines", "curves", "contraction")
NETWORK = {"classes": "1,6,7", "K": 2, "n": 16, "R": 2, "batch_size": 4, "device": "cpu"}
SYNTHETIC = {"dataset": "synthetic-regression", "model": "linear", "K": 4, "n": 30, "R": 4}
NOISY = {"update_noise": 0.05, "clip": 1.0}
LOGISTIC = {"model": "logistic"}
AGE = {"label_column": "age"}
FOUR_SITES = patients((160, 140, 120, 90))


def with_visits():
    table = patients((200, 180, 160))
    return table.assign(patient=table.index * 2 // 5)


def on_table(table=FOUR_SITES, **keys):
    return lambda _: run(dataset=table, **HOSPITALS | keys)


def at_sites(table, policy, roles=(), **keys):
    def study(folder):
        return on_grid(site_grid(table, folder, policy=policy, **dict(roles)), **AT_SITES | keys)

    return study


def simulated(**keys):
    return lambda _: run(**keys)


def measured_app(_):
    serve(server_app.app, nodes=2)
    return fedgen_flwr.load()


STUDIES = {
    "svm": simulated(**SMALL | {"n": 100, "R": [1, 10], "trials": 2, "unseen": 30}),
    "svm-noise": simulated(**SMALL | NOISY, strategy="fedavg,median,relay", repeats=2),
    "svm-masked": simulated(**SMALL | NOISY, secure_sums=True, metrics="auc"),
    "svm-checkpoint": simulated(**SMALL, held_out="checkpoint", personalise="finetune"),
    "svm-contraction": simulated(**SMALL, contraction=True, radius=1.0),
    "methods": simulated(**SMALL, strategy="scaffold,ditto,fednova", per_round=2, unseen=3),
    "tuned": simulated(**SMALL | {"lr": [0.01, 0.1, 0.3], "R": 12}, tune="lr", trials=2),
    "many-classes": simulated(
        **LOGISTIC, classes="all", K=10, n=40, partition="dirichlet", metrics="auc,membership"
    ),
    "drift": simulated(**SYNTHETIC, solver="sgd", drift=1.0, error_tolerance=1.0),
    "regression-masked": simulated(**SYNTHETIC, secure_sums=True),
    "mlp": simulated(**NETWORK, model="mlp", hidden="16", strategy="fedavg,fedper"),
    "resnet": simulated(**NETWORK, model="resnet8", normalisation="estimate", lr=0.01),
    "table-svm": on_table(features=50, class_weight="balanced", unseen_clients="east"),
    "table-logistic": on_table(**LOGISTIC, unseen="each", target_sensitivity=0.9),
    "table-linear": on_table(model="linear", **AGE, metrics="rmse,mae,r2", trials=2),
    "table-trees": on_table(model="trees", R=4),
    "table-effects": on_table(model="effects"),
    "table-groups": on_table(with_visits(), **LOGISTIC, group_column="patient", trials=2),
    "table-in-time": on_table(FOUR_SITES.reset_index(), features=50, R=4, time_column="index"),
    "table-private": on_table(**LOGISTIC | DECLARED, epsilon="2,inf"),
    "table-cell-rule": on_table(with_one_alone("a category"), **LOGISTIC, min_count=5),
    "sites-logistic": at_sites(with_one_alone("a single 1"), DEFAULT, **LOGISTIC),
    "sites-effects": at_sites(patients(), DEFAULT, model="effects"),
    "sites-trees": at_sites(patients(), {}, model="trees", R=3, target_sensitivity=0.8),
    "sites-groups": at_sites(
        with_visits(), {"group_column": "patient"}, model="linear", group_column="patient", **AGE
    ),
    "sites-unmasked": at_sites(patients(), {"secure_sums": []}, **LOGISTIC, baselines=True),
    "sites-svm": at_sites(
        patients(), {"secure_sums": []}, features=50, R=3, personalise="finetune"
    ),
    "sites-unseen": at_sites(
        FOUR_SITES, {}, {"east": {"role": "unseen"}}, sites="north,south,west,east", **LOGISTIC
    ),
    "sites-budget": at_sites(patients(), {"epsilon": 2}, **LOGISTIC | DECLARED, epsilon=1),
    "measured-app": measured_app,
}


def figures(results):
    """Return two sums over each column of numbers, the second of which depends on their order."""
    found = {}
    for name in TABLES:
        for column, values in getattr(results, name).select_dtypes("number").items():
            numbers = values.to_numpy(float, na_value=-1).clip(max=1e9)
            sums = numbers.mean(), (numbers * np.cos(np.arange(len(numbers)))).mean()
            found[f"{name}/{column}"] = [float(f"{one:.6g}") for one in sums]
    return found


@pytest.mark.slow
@pytest.mark.usefixtures("smooth_networks")
@pytest.mark.parametrize("name", STUDIES)
def test_the_figures_have_not_moved(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Records, "noise_secret", lambda _: b"secret")
    monkeypatch.setattr("clients.privacy.private_jobs._digest", lambda *_: b"job")
    found, path = figures(STUDIES[name](tmp_path)), PINNED / f"{name}.json"
    if os.environ.get("FEDGEN_PIN"):
        path.write_text(json.dumps(found).replace("], ", "],\n ") + "\n")
    pinned = json.loads(path.read_text())
    assert found.keys() == pinned.keys()
    for column, values in pinned.items():
        np.testing.assert_allclose(found[column], values, rtol=1e-3, atol=1e-4, err_msg=column)
