"""Figures of the first release, on the named data sets. No later change may move them.

Never regenerate tests/fixtures/pinned.json: commit d294884 wrote it, with `figures` below.
"""

import json

import numpy as np
import pytest

from tests.support import ROOT, SMALL, run

NOISY = {"update_noise": 0.05, "clip": 1.0}
SYNTHETIC = {"dataset": "synthetic-regression", "model": "linear", "K": 4, "n": 30, "R": 3}
NETWORK = {"classes": "1,6,7", "K": 2, "n": 16, "R": 2, "batch_size": 4, "device": "cpu"}
SETTINGS = {
    "strategies": SMALL | {"strategy": "fedavg,fedavgm,fedadam,median,relay", "trials": 2},
    "relay with an intercept": SMALL | {"strategy": "relay", "intercept": True, **NOISY},
    "a user's rule": SMALL | {"strategy": "tests.plugins:Halfway", "server_lr": "auto"},
    "noise": SMALL | NOISY | {"strategy": "fedavg,median,fedadam", "repeats": 2},
    "noise and a radius": SMALL | NOISY | {"radius": 1.0, "classes": "1,6,7"},
    "sampled clients": SMALL | {"per_round": 2, "R": 6, "passes": 2, "proximal": 0.1},
    "steps": SMALL | {"schedule": "steps", "steps": 40, "epochs": "auto"},
    "learned prior": SMALL | {"K": 8, "n": 100, "R": 10, "lr": 0.05},
    "dirichlet, unseen": SMALL | {"partition": "dirichlet", "unseen": 30, "trials": 2},
    "noisy clients": SMALL | {"noisy_clients": 0.5, "features": 0, "lr": 0.01, "init": "sphere"},
    "contraction": SMALL | {"contraction": True, "R": [2, 4], "radius": 1.0, "trials": 2},
    "exact": SYNTHETIC | {"unseen": 3, "intercept": [False, True]},
    "linear by SGD": SYNTHETIC | {"solver": "sgd", "radius": [0, 0.5], "proximal": 0.1},
    "a user's network": NETWORK
    | {"model": "tests.plugins:smooth_perceptron", "momentum": 0.5, "proximal": [0, 0.3]},
    "a local rule": NETWORK
    | {"model": "tests.plugins:smooth_perceptron", "local": "tests.plugins:adam"},
    "resnet8": NETWORK | {"model": "resnet8", "normalisation": "average,estimate", "lr": 0.01},
}


def figures(keys):
    """Run a study, and return its tables' numbers and two sums over each model."""
    results, found = run(**keys), {}
    saved = [results.model(number) for number in results.runs["run"]]
    trained = [model.parameters[model.card.layout.trained].astype(float) for model in saved]
    found["models/length"] = [np.linalg.norm(model) for model in trained]
    found["models/projection"] = [model @ np.cos(np.arange(len(model))) for model in trained]
    tables = {
        "runs": r"(empirical|population|unseen|excess)_(risk|loss)$|^bytes|^local|^sensitivity",
        "rounds": "^population_risk",
        "certificates": "^value",
        "baselines": "^risk",
        "contraction": "^q_",
    }
    for name, pattern in tables.items():
        for column, values in getattr(results, name).filter(regex=pattern).items():
            found[f"{name}/{column}"] = values.tolist()
    return found


@pytest.mark.usefixtures("smooth_networks")
@pytest.mark.parametrize("name", SETTINGS)
def test_the_first_releases_figures_have_not_moved(name):
    pinned = json.loads((ROOT / "tests/fixtures/pinned.json").read_text())[name]
    keys = SETTINGS[name]
    found = figures(keys)
    if name == "exact":  # the first release counted the solver's sums in both directions
        assert found.pop("runs/bytes_sent") == [3 * 4 * 4 * (d + d * (d + 1)) for d in (10, 11)]
        del pinned["runs/bytes_sent"]
    for column, values in pinned.items():
        np.testing.assert_allclose(found[column], values, rtol=2e-4, atol=2e-5, err_msg=column)
